#include "worker/step/commit.h"

#include <set>

#include "absl/time/clock.h"
#include "common/sharding/wire.h"
#include "worker/state/claims.h"

namespace shardkeep {
namespace {

FoldTask ChecksumOf(std::span<const float> words) {
  return {words.data(), std::ssize(words), nullptr, FoldKind::kChecksum};
}

}  // namespace

absl::StatusOr<v1::Decision> Commit::Decide(GatherSchedule::Gathers gathers, bool arenas_alike) {
  SK_ASSIGN_OR_RETURN(std::optional<v1::Error> objection, Prepare());
  if (arenas_alike && totals_.writing() != 0) {
    SK_ASSIGN_OR_RETURN(const std::optional<v1::Error> difference, CompareWritten());
    if (!objection) objection = difference;
  }
  Span span{.start_ns = NowNs()};
  v1::Ballot ballot =
      ClaimsFor(step_, plane_.store(), shards_.own->pending_writes().need_matching());
  ClaimWeights(arenas_alike ? SampleWeights() : std::vector<double>(), ballot);
  if (plane_.store().member() == 0) ballot.mutable_gathers()->Swap(&gathers);
  if (objection) *ballot.mutable_objection() = *objection;
  const auto bytes = static_cast<int64_t>(ballot.ByteSizeLong());
  absl::SleepFor(options_.delays[kVote]);
  auto decision = Vote(std::move(ballot), span);
  span.end_ns = NowNs();
  timeline_.AddSpan(kVote, span, bytes);
  if (decision.ok() && !decision->has_refusal() && objection) {
    return absl::InternalError("the group committed a step that this member voted against.");
  }
  return decision;
}

absl::StatusOr<v1::Decision> Commit::Vote(v1::Ballot ballot, Span& span) {
  std::optional<v1::Decision> of_part;
  if (plane_.members().division().parts() > 1) {
    // Only the first claim, on the kind of step, means the same in every part.
    SK_ASSIGN_OR_RETURN(of_part, plane_.part_votes().Vote(ballot, span));
    ballot.mutable_claims()->DeleteSubrange(1, ballot.claims_size() - 1);
    if (of_part->has_refusal()) *ballot.mutable_objection() = of_part->refusal();
  }
  if (!ballot.has_objection()) {
    SK_ASSIGN_OR_RETURN(const CommitId commit, lifecycle_.NextCommit());
    ballot.set_commit_id(ToWire(commit));
  }
  SK_ASSIGN_OR_RETURN(v1::Decision decision, plane_.votes().Vote(std::move(ballot), span));
  if (of_part) decision.mutable_gathers()->Swap(of_part->mutable_gathers());
  return decision;
}

absl::StatusOr<std::optional<v1::Error>> Commit::Prepare() {
  SK_RETURN_IF_ERROR(shards_.own->FindTrainerWrites());
  absl::Status objection = shards_.own->Prepare(step_, totals_, next_);
  if (shards_.twin_shard) {
    ShardStore::Progress twin_next = next_;
    SK_ASSIGN_OR_RETURN(twin_next.tracked, plane_.replicator().Replicate(
                                               BucketsWithGradients(), totals_.clamped() != 0,
                                               BucketsWithResults(), next_.tracked));
    objection.Update(shards_.twin_shard->Prepare(step_, totals_, std::move(twin_next)));
  }
  if (objection.ok()) return std::nullopt;
  return ToProto(WithContext(absl::StrCat("rank ", options_.rank, " refuses the step"), objection));
}

std::vector<int> Commit::BucketsWithGradients() const {
  const Plan& plan = plane_.plan();
  std::vector<int> buckets;
  for (int bucket = 0; bucket < plan.bucket_count() && totals_.updating() != 0; ++bucket) {
    const auto is_used = [&](const Piece& piece) { return totals_.users(piece.tensor) != 0; };
    if (std::ranges::any_of(plan.buckets()[bucket].pieces, is_used)) buckets.push_back(bucket);
  }
  return buckets;
}

std::vector<int> Commit::BucketsWithResults() const {
  const Plan& plan = plane_.plan();
  std::set<int> buckets;
  for (const v1::ParameterGroup& group : step_.groups()) {
    if (group.optimizer() != kInTrainers) continue;
    for (const int tensor : group.tensors()) {
      if (tensor < 0 || tensor >= plan.tensors()) continue;  // The vote will be refused.
      const Placement& placement = plan.placement(tensor);
      for (int at = placement.first_bucket; at < placement.end_bucket; ++at) buckets.insert(at);
    }
  }
  return {buckets.begin(), buckets.end()};
}

std::span<const float> Commit::WordsOf(int tensor) const {
  const TensorSpec& spec = spec_.tensors[tensor];
  const Placement& placement = plane_.plan().placement(tensor);
  if (placement.sharded || spec.dtype == DType::kByte) return {};
  // The last word may reach into the padding, which is the same on all members.
  const size_t words = (spec.elements() * SizeOf(spec.dtype) + sizeof(float) - 1) / sizeof(float);
  const std::byte* const start = plane_.store().ArenaBytes(placement.offset, 0).data();
  return {reinterpret_cast<const float*>(start), words};
}

std::vector<double> Commit::SampleWeights() {
  constexpr size_t kWords = 16;
  std::vector<FoldTask> tasks;
  for (int tensor = 0; tensor < plane_.plan().tensors() && plane_.plan().trainers() > 1; ++tensor) {
    const std::span<const float> words = WordsOf(tensor);
    if (!words.empty()) tasks.push_back(ChecksumOf(words.first(std::min(kWords, words.size()))));
    if (words.size() > kWords) tasks.push_back(ChecksumOf(words.last(kWords)));
  }
  return plane_.reducer().Fold(std::move(tasks));
}

absl::StatusOr<std::optional<v1::Error>> Commit::CompareWritten() {
  v1::Ballot ballot;
  ballot.mutable_sums()->Resize(plane_.plan().tensors(), 0);
  for (const int tensor : step_.written()) ballot.set_sums(tensor, 1);
  SK_ASSIGN_OR_RETURN(const v1::Decision writers, plane_.VoteInPart(std::move(ballot)));
  std::vector<int> tensors;
  std::vector<FoldTask> tasks;
  for (int tensor = 0; tensor < std::min(writers.sums_size(), plane_.plan().tensors()); ++tensor) {
    if (writers.sums(tensor) == 0 || WordsOf(tensor).empty()) continue;
    tensors.push_back(tensor);
    tasks.push_back(ChecksumOf(WordsOf(tensor)));
  }
  const std::vector<double> own = plane_.reducer().Fold(std::move(tasks));
  ballot = {};
  ballot.mutable_maxima()->Add(own.begin(), own.end());
  SK_ASSIGN_OR_RETURN(const v1::Decision largest, plane_.VoteInPart(std::move(ballot)));
  const auto differing = std::ranges::mismatch(own, largest.maxima()).in1;
  if (differing == own.end()) return std::nullopt;
  return ToProto(Refused("the ranks have written different values to \"",
                         spec_.tensors[tensors[differing - own.begin()]].name, "\". ",
                         kSameWrites));
}

Outcome Commit::Describe(const v1::Decision& decision, v1::Stepped& stepped) const {
  const Plan& plan = plane_.plan();
  for (int tensor = 0; tensor < plan.tensors(); ++tensor) {
    if (totals_.users(tensor) != 0) stepped.add_used(tensor);
  }
  if (decision.has_refusal()) {
    *stepped.mutable_refusal() = decision.refusal();
    return kRefused;
  }
  for (const int bucket : shards_.own->ChangingBuckets()) {
    if (!plan.buckets()[bucket].sharded) stepped.add_buckets_in_flight(bucket);
  }
  stepped.set_steps(next_.steps);
  stepped.set_early(!next_.exact);
  stepped.set_pause(next_.exact && totals_.pausing() != 0);
  stepped.set_resumable(totals_.resumable() == plane_.members().division().size());
  stepped.set_skipped(!shards_.own->finite());
  return stepped.skipped() ? kSkipped : kCommitted;
}

absl::Status Commit::Apply(const v1::Decision& decision, ShardVersion version) {
  if (!decision.has_refusal()) {
    return lifecycle_.Commit(CommitId{decision.commit_id()}, [&] { return Broadcast(version); });
  }
  for (Shard* shard : shards_.shards()) {
    shard->Withdraw();
    shard->reader().Open(version);
  }
  return absl::OkStatus();
}

// The whole commit is applied before anything can fail for a reason outside this worker.
absl::Status Commit::Broadcast(ShardVersion version) {
  const auto ready = [](int bucket) {
    v1::WorkerMessage message;
    message.mutable_weights_ready()->set_bucket(bucket);
    return message;
  };
  std::vector<int> broadcast;
  const auto publish = [&](int bucket, std::shared_ptr<Event> updated) {
    if (plane_.plan().buckets()[bucket].sharded) return;
    broadcast.push_back(bucket);
    plane_.gatherer().Broadcast(
        bucket, std::move(updated),
        trainer_.SendOnSuccess(plane_.on_gpu() ? std::nullopt : std::optional(ready(bucket))));
    if (!plane_.on_gpu() || !plane_.Poll().ok()) return;
    v1::WorkerMessage queued;
    queued.mutable_weights_queued()->set_bucket(bucket);
    trainer_.Send(std::move(queued));
  };
  for (Shard* shard : shards_.shards()) {
    SK_RETURN_IF_ERROR(
        shard->Apply(shard == shards_.own.get() ? publish : Shard::Publisher(),
                     [&reader = shard->reader(), version] { reader.Open(version); }));
  }
  plane_.reducer().HoldUntil(shards_.own->applied());
  if (!plane_.on_gpu() || broadcast.empty()) return absl::OkStatus();
  plane_.Confirm(
      [ready, broadcast, send = trainer_.reply(), &scope = scope_](const absl::Status& status) {
        if (!status.ok()) return scope.Halt(status);
        for (const int bucket : broadcast) send(ready(bucket));
      });
  return absl::OkStatus();
}

}  // namespace shardkeep
