#include "worker/step_driver.h"

#include <algorithm>
#include <cmath>

#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/wire.h"
#include "worker/claims.h"

namespace shardkeep {

StepDriver::StepDriver(const StepContext& context)
    : context_(context),
      plan_(context.store.plan()),
      edits_(context.store, context.generation.gate()),
      order_(plan_.BackwardOrder()) {}

absl::Status StepDriver::Run() {
  while (true) {
    SK_ASSIGN_OR_RETURN(const auto request, NextRequest());
    const absl::Status status = Serve(request);
    if (!status.ok() && request.has_step()) ++context_.surroundings.telemetry.steps[kAborted];
    SK_RETURN_IF_ERROR(status);
  }
}

absl::StatusOr<v1::TrainerMessage> StepDriver::NextRequest() {
  while (true) {
    // A trainer may compute for any time; if it dies or freezes, the mailbox is closed.
    SK_ASSIGN_OR_RETURN(auto request, context_.requests.Pop(absl::InfiniteDuration()));
    if (!request.has_fetch() && !request.has_write()) return request;
    SK_RETURN_IF_ERROR(request.has_fetch() ? Fetch(request)
                                           : edits_.Hold(std::move(*request.mutable_write())));
  }
}

absl::Status StepDriver::Serve(const v1::TrainerMessage& request) {
  if (request.has_share_bytes()) return ShareBytes();
  if (request.has_begin_round()) return BeginRound(request.begin_round());
  if (request.has_edit()) return Edit(request.edit());
  if (request.has_measure()) return Measure();
  if (request.has_step()) return Step(request.step());
  return Invalid("the trainer sent a message out of turn, of kind ", request.kind_case(), ".");
}

absl::Status StepDriver::Fetch(const v1::TrainerMessage& request) {
  const v1::Fetch& fetch = request.fetch();
  SK_RETURN_IF_ERROR(CheckFetch(plan_, fetch));
  const std::vector<int> due = gathers_.Want(fetch.bucket());
  if (due.empty()) {
    context_.generation.fetcher().Serve(request, context_.reply);
    return absl::OkStatus();
  }
  SK_RETURN_IF_ERROR(BeginMeeting());
  JoinGathers(std::span(due).first(due.size() - 1));
  SK_RETURN_IF_ERROR(context_.AwaitTrainer(plan_.FetchFence(fetch.slot())));
  v1::WorkerMessage fetched;
  fetched.mutable_fetched()->set_slot(fetch.slot());
  context_.generation.gatherer().Gather(fetch.bucket(), fetch.slot(),
                                        context_.ReplyOnSuccess(fetched));
  return absl::OkStatus();
}

void StepDriver::JoinGathers(std::span<const int> buckets) {
  for (const int bucket : buckets) {
    context_.generation.gatherer().Gather(bucket, plan_.fetch_slots(),
                                          context_.ReplyOnSuccess(std::nullopt));
  }
}

absl::Status StepDriver::ShareBytes() {
  Agenda own(plan_);
  own.wanting_bytes() = 1;
  SK_RETURN_IF_ERROR(context_.AwaitTrainer(Plan::kStepFence));
  SK_RETURN_IF_ERROR(Meet(std::move(own)).status());
  context_.ReplyDone();
  return absl::OkStatus();
}

absl::Status StepDriver::BeginRound(const v1::BeginRound& round) {
  Agenda own(plan_);
  own.with_gradients() = 1;
  for (const int bucket : round.buckets()) {
    SK_RETURN_IF_ERROR(CheckIndex("a bucket", bucket, plan_.bucket_count()));
    if (plan_.buckets()[bucket].dtype == DType::kByte) return Invalid("bytes have no gradient.");
    own.senders(bucket) = 1;
  }
  return Meet(std::move(own)).status();
}

absl::Status StepDriver::Edit(const v1::Edit& edit) {
  SK_RETURN_IF_ERROR(
      CheckRange("the kind of an edit", edit.kind(), v1::Edit::KIND_DROP, v1::Edit::Kind_MAX));
  for (const int tensor : edit.tensors()) {
    SK_RETURN_IF_ERROR(CheckIndex("a tensor in an edit", tensor, plan_.tensors()));
  }
  // An edit is meant for the whole sum, so members with more backward passes finish those first.
  // A member that has run none does not know of theirs, and so asks, unless it is only clearing.
  const bool clears = edit.kind() == v1::Edit::KIND_DROP || edit.kind() == v1::Edit::KIND_ZERO;
  if (!quiet_ || (!clears && !sum_in_use_)) {
    SK_RETURN_IF_ERROR(MeetUntilQuiet(Agenda(plan_), 0).status());
  }
  sum_in_use_ = !clears;
  context_.generation.reducer().Apply(edit, rounds_);
  return absl::OkStatus();
}

absl::Status StepDriver::Measure() {
  SK_ASSIGN_OR_RETURN(Agenda totals, MeetUntilQuiet(Agenda(plan_), 0));
  sum_in_use_ = true;
  v1::WorkerMessage message;
  for (int tensor = 0; tensor < plan_.tensors(); ++tensor) {
    message.mutable_norms()->add_norms(std::sqrt(totals.squares(tensor)) / plan_.members());
    if (totals.users(tensor) != 0) message.mutable_norms()->add_used(tensor);
  }
  context_.reply(std::move(message));
  return absl::OkStatus();
}

absl::Status StepDriver::Step(const v1::Step& step) {
  Agenda own(plan_);
  own.at_step() = 1;
  for (int i = 0; i < step.observed_order_size(); ++i) {
    SK_RETURN_IF_ERROR(CheckIndex("a bucket", step.observed_order(i), plan_.bucket_count()));
    own.place(step.observed_order(i)) = i + 1;
  }
  SK_RETURN_IF_ERROR(context_.AwaitTrainer(Plan::kStepFence));
  context_.generation.fetcher().Pause();
  SK_ASSIGN_OR_RETURN(Agenda totals, MeetUntilQuiet(own, plan_.members()));
  sum_in_use_ = false;
  context_.generation.gate().Close(version_++);
  const absl::Status edited = edits_.Apply();
  const absl::StatusOr<Updater::Prepared> update =
      edited.ok() ? context_.generation.updater().Prepare(step, totals) : edited;
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, Vote(step, update.status()));
  if (!decision.has_refusal()) edits_.Conclude();
  gathers_.BeginStep(decision.gathers());

  v1::WorkerMessage message;
  v1::Stepped& stepped = *message.mutable_stepped();
  LearnOrder(totals, stepped);
  for (int tensor = 0; tensor < plan_.tensors(); ++tensor) {
    if (totals.users(tensor) != 0) stepped.add_used(tensor);
  }
  Outcome outcome = kCommitted;
  if (decision.has_refusal()) {
    outcome = kRefused;
    *stepped.mutable_refusal() = decision.refusal();
  } else if (!update.ok()) {
    return absl::InternalError("the group committed a step that this member voted against.");
  } else if (!update->finite) {
    outcome = kSkipped;
    stepped.set_skipped(true);
  } else {
    for (const int bucket : update->buckets) {
      if (!plan_.buckets()[bucket].sharded) stepped.add_buckets_in_flight(bucket);
    }
  }
  const int64_t started_ns = std::exchange(step_start_ns_, NowNs());
  context_.surroundings.telemetry.EndStep(outcome,
                                          static_cast<double>(step_start_ns_ - started_ns) * 1e-9);
  context_.reply(std::move(message));
  // If word of a failure has overtaken that reply, the trainer takes its weights to be unchanged.
  SK_RETURN_IF_ERROR(context_.generation.Poll());
  if (outcome == kCommitted) return Commit(*update);
  context_.generation.gate().Open(version_);
  return absl::OkStatus();
}

absl::Status StepDriver::BeginMeeting() {
  if (std::exchange(meeting_, true)) return absl::OkStatus();
  SK_RETURN_IF_ERROR(context_.generation.gatherer().Drain());
  return context_.attendance.Begin();
}

absl::StatusOr<Agenda> StepDriver::Meet(Agenda own) {
  SK_RETURN_IF_ERROR(BeginMeeting());
  JoinGathers(gathers_.Tick());
  if (own.with_gradients() == 0) context_.generation.reducer().Measure(own);
  Agenda totals = own;
  SK_RETURN_IF_ERROR(context_.generation.reducer().Share(totals));
  const bool round = totals.with_gradients() != 0;
  if (!round) SK_RETURN_IF_ERROR(context_.attendance.Settle());
  if (totals.wanting_bytes() != 0) SK_RETURN_IF_ERROR(AdoptBytes());
  if (round) SK_RETURN_IF_ERROR(RunRound(own, totals));
  // A member that wants bytes is about to run another pass.
  quiet_ = !round && (quiet_ || totals.wanting_bytes() == 0);
  meeting_ = false;
  return totals;
}

absl::Status StepDriver::AdoptBytes() {
  for (int bucket = 0; bucket < plan_.bucket_count(); ++bucket) {
    if (plan_.buckets()[bucket].dtype != DType::kByte) continue;
    context_.generation.gatherer().AdoptFirstMember(bucket);
  }
  return context_.on_gpu() ? context_.Confirm() : context_.generation.gatherer().Drain();
}

absl::StatusOr<Agenda> StepDriver::MeetUntilQuiet(const Agenda& own, int at_step) {
  while (true) {
    SK_ASSIGN_OR_RETURN(Agenda totals, Meet(own));
    if (quiet_ && totals.wanting_bytes() == 0 && totals.at_step() >= at_step) return totals;
  }
}

absl::Status StepDriver::RunRound(Agenda& own, Agenda& totals) {
  ++rounds_;
  std::vector<int> buckets = order_;
  std::erase_if(buckets, [&](int bucket) { return totals.senders(bucket) == 0; });
  for (const int bucket : buckets) SK_RETURN_IF_ERROR(context_.store.EnsureGradient(bucket));
  for (const int bucket : buckets) {
    std::optional<int64_t> offset;
    std::optional<v1::WorkerMessage> receipt;
    if (own.senders(bucket) != 0) {
      SK_ASSIGN_OR_RETURN(offset, AwaitBucket(bucket));
      receipt.emplace().mutable_buckets_reduced()->set_count(++buckets_received_);
    }
    JoinGathers(gathers_.Tick());
    context_.generation.reducer().Reduce(bucket, offset,
                                         context_.ReplyOnSuccess(std::move(receipt)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<int64_t>> StepDriver::AwaitBucket(int bucket) {
  SK_ASSIGN_OR_RETURN(const auto request, NextRequest());
  const v1::BucketReady& ready = request.bucket_ready();
  if (!request.has_bucket_ready() || ready.bucket() != bucket) {
    return Invalid("the trainer did not send bucket ", bucket, ", which was next in its round.");
  }
  for (const int tensor : ready.tensors()) {
    SK_RETURN_IF_ERROR(CheckIndex("a tensor in a bucket", tensor, plan_.tensors()));
    const Placement& placement = plan_.placement(tensor);
    SK_RETURN_IF_ERROR(CheckRange(absl::StrCat("the bucket of tensor ", tensor), bucket,
                                  placement.first_bucket, placement.end_bucket - 1));
    context_.store.tensor(tensor).has_gradient = true;
  }
  if (ready.tensors().empty()) return std::nullopt;
  if (ready.has_slot()) {
    SK_RETURN_IF_ERROR(CheckIndex("a slot", ready.slot(), Plan::kSlots));
    SK_RETURN_IF_ERROR(context_.AwaitTrainer(Plan::GradientFence(bucket, ready.slot())));
    return plan_.slot_offset(ready.slot());
  }
  if (!plan_.has_resident_buffers()) return Invalid("this plan's buckets need a slot.");
  SK_RETURN_IF_ERROR(context_.AwaitTrainer(Plan::GradientFence(bucket, std::nullopt)));
  context_.store.NoteResidentUse(bucket);
  return plan_.buckets()[bucket].resident_offset;
}

absl::StatusOr<v1::Decision> StepDriver::Vote(const v1::Step& step, const absl::Status& objection) {
  const WorkerOptions& options = context_.surroundings.options;
  Span span{.start_ns = NowNs()};
  v1::Ballot ballot = ClaimsFor(step, context_.store, edits_.need_matching());
  GatherSchedule::Gathers wanted = gathers_.TakeWanted();
  if (context_.store.member() == 0) ballot.mutable_gathers()->Swap(&wanted);
  if (!objection.ok()) {
    *ballot.mutable_objection() =
        ToProto(WithContext(absl::StrCat("rank ", options.rank, " refuses the step"), objection));
  }
  const auto bytes = static_cast<int64_t>(ballot.ByteSizeLong());
  absl::SleepFor(options.delays[kVote]);
  auto decision = context_.generation.votes().Vote(std::move(ballot), span);
  span.end_ns = NowNs();
  context_.surroundings.telemetry.timeline.AddSpan(kVote, span, bytes);
  return decision;
}

void StepDriver::LearnOrder(Agenda& totals, v1::Stepped& stepped) {
  if (totals.place(order_.front()) == 0) return;
  std::stable_sort(order_.begin(), order_.end(),
                   [&](int a, int b) { return totals.place(a) < totals.place(b); });
  stepped.mutable_order()->Add(order_.begin(), order_.end());
}

absl::Status StepDriver::Commit(const Updater::Prepared& update) {
  Generation& generation = context_.generation;
  const auto ready = [](int bucket) {
    v1::WorkerMessage message;
    message.mutable_weights_ready()->set_bucket(bucket);
    return message;
  };
  std::shared_ptr<Event> updated;
  std::vector<int> broadcast;
  for (const int bucket : update.buckets) {
    updated = generation.updater().Update(update, bucket);
    if (plan_.buckets()[bucket].sharded) continue;
    broadcast.push_back(bucket);
    generation.gatherer().Broadcast(
        bucket, updated,
        context_.ReplyOnSuccess(context_.on_gpu() ? std::nullopt : std::optional(ready(bucket))));
    if (!context_.on_gpu() || !generation.Poll().ok()) continue;
    v1::WorkerMessage queued;
    queued.mutable_weights_queued()->set_bucket(bucket);
    context_.reply(std::move(queued));
  }
  if (updated) generation.reducer().HoldUntil(updated);
  generation.updater().Conclude(
      update, [&gate = generation.gate(), version = version_] { gate.Open(version); });
  if (!context_.on_gpu()) return absl::OkStatus();
  SK_RETURN_IF_ERROR(context_.Confirm());
  for (const int bucket : broadcast) context_.reply(ready(bucket));
  return absl::OkStatus();
}

}  // namespace shardkeep
