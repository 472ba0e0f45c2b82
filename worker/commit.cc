#include "worker/commit.h"

#include "absl/time/clock.h"
#include "common/wire.h"
#include "worker/claims.h"

namespace shardkeep {

absl::StatusOr<v1::Decision> Commit::Decide(GatherSchedule::Gathers gathers) {
  SK_ASSIGN_OR_RETURN(const std::optional<v1::Error> objection, Prepare());
  Span span{.start_ns = NowNs()};
  v1::Ballot ballot = ClaimsFor(step_, context_.store, holding_.own->edits().need_matching());
  if (context_.store.member() == 0) ballot.mutable_gathers()->Swap(&gathers);
  if (objection) *ballot.mutable_objection() = *objection;
  const auto bytes = static_cast<int64_t>(ballot.ByteSizeLong());
  absl::SleepFor(context_.surroundings.options.delays[kVote]);
  auto decision = Vote(std::move(ballot), span);
  span.end_ns = NowNs();
  context_.surroundings.telemetry.timeline.AddSpan(kVote, span, bytes);
  if (decision.ok() && !decision->has_refusal() && objection) {
    return absl::InternalError("the group committed a step that this member voted against.");
  }
  return decision;
}

absl::StatusOr<v1::Decision> Commit::Vote(v1::Ballot ballot, Span& span) {
  Generation& generation = context_.generation;
  std::optional<v1::Decision> of_part;
  if (generation.division().parts() > 1) {
    // Only the first claim, on the kind of step, means the same in every part.
    SK_ASSIGN_OR_RETURN(of_part, generation.part_votes().Vote(ballot, span));
    ballot.mutable_claims()->DeleteSubrange(1, ballot.claims_size() - 1);
    if (of_part->has_refusal()) *ballot.mutable_objection() = of_part->refusal();
  }
  if (!ballot.has_objection()) {
    SK_ASSIGN_OR_RETURN(const uint64_t version, context_.estate.custody.Promise());
    ballot.set_version(version);
  }
  SK_ASSIGN_OR_RETURN(v1::Decision decision, generation.votes().Vote(std::move(ballot), span));
  if (of_part) decision.mutable_gathers()->Swap(of_part->mutable_gathers());
  return decision;
}

absl::StatusOr<std::optional<v1::Error>> Commit::Prepare() {
  SK_RETURN_IF_ERROR(holding_.own->FindEdits());
  absl::Status objection = holding_.own->Prepare(step_, totals_, next_);
  if (holding_.ward) {
    ShardStore::Progress wards = next_;
    SK_ASSIGN_OR_RETURN(wards.tracked,
                        context_.generation.replicator().Replicate(
                            BucketsWithGradients(), totals_.clamped() != 0, next_.tracked));
    objection.Update(holding_.ward->Prepare(step_, totals_, std::move(wards)));
  }
  if (objection.ok()) return std::nullopt;
  const int rank = context_.surroundings.options.rank;
  return ToProto(WithContext(absl::StrCat("rank ", rank, " refuses the step"), objection));
}

std::vector<int> Commit::BucketsWithGradients() const {
  const Plan& plan = context_.store.plan();
  std::vector<int> buckets;
  for (int bucket = 0; bucket < plan.bucket_count() && totals_.updating() != 0; ++bucket) {
    const auto is_used = [&](const Piece& piece) { return totals_.users(piece.tensor) != 0; };
    if (std::ranges::any_of(plan.buckets()[bucket].pieces, is_used)) buckets.push_back(bucket);
  }
  return buckets;
}

Outcome Commit::Describe(const v1::Decision& decision, v1::Stepped& stepped) const {
  const Plan& plan = context_.store.plan();
  for (int tensor = 0; tensor < plan.tensors(); ++tensor) {
    if (totals_.users(tensor) != 0) stepped.add_used(tensor);
  }
  if (decision.has_refusal()) {
    *stepped.mutable_refusal() = decision.refusal();
    return kRefused;
  }
  for (const int bucket : holding_.own->ChangingBuckets()) {
    if (!plan.buckets()[bucket].sharded) stepped.add_buckets_in_flight(bucket);
  }
  stepped.set_steps(next_.steps);
  stepped.set_early(!next_.exact);
  stepped.set_pause(next_.exact && totals_.pausing() != 0);
  stepped.set_resumable(totals_.resumable() == context_.generation.division().size());
  stepped.set_skipped(!holding_.own->finite());
  return stepped.skipped() ? kSkipped : kCommitted;
}

absl::Status Commit::Apply(const v1::Decision& decision, uint64_t version) {
  if (!decision.has_refusal()) {
    return context_.estate.custody.Commit(decision.version(), [&] { return Broadcast(version); });
  }
  for (Shard* shard : holding_.shards()) {
    shard->Withdraw();
    shard->gate().Open(version);
  }
  return absl::OkStatus();
}

// It applies all of the commit before anything can fail for a reason outside this worker.
absl::Status Commit::Broadcast(uint64_t version) {
  Generation& generation = context_.generation;
  const auto ready = [](int bucket) {
    v1::WorkerMessage message;
    message.mutable_weights_ready()->set_bucket(bucket);
    return message;
  };
  std::vector<int> broadcast;
  const auto publish = [&](int bucket, std::shared_ptr<Event> updated) {
    if (context_.store.plan().buckets()[bucket].sharded) return;
    broadcast.push_back(bucket);
    generation.gatherer().Broadcast(
        bucket, std::move(updated),
        context_.ReplyOnSuccess(context_.on_gpu() ? std::nullopt : std::optional(ready(bucket))));
    if (!context_.on_gpu() || !generation.Poll().ok()) return;
    v1::WorkerMessage queued;
    queued.mutable_weights_queued()->set_bucket(bucket);
    context_.reply(std::move(queued));
  };
  for (Shard* shard : holding_.shards()) {
    SK_RETURN_IF_ERROR(shard->Apply(shard == holding_.own.get() ? publish : Shard::Publisher(),
                                    [&gate = shard->gate(), version] { gate.Open(version); }));
  }
  generation.reducer().HoldUntil(holding_.own->applied());
  if (!context_.on_gpu() || broadcast.empty()) return absl::OkStatus();
  generation.Confirm(
      [ready, broadcast, send = context_.reply, &term = context_.term](const absl::Status& status) {
        if (!status.ok()) return term.Halt(status);
        for (const int bucket : broadcast) send(ready(bucket));
      });
  return absl::OkStatus();
}

}  // namespace shardkeep
