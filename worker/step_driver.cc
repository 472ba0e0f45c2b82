#include "worker/step_driver.h"

#include <algorithm>
#include <cmath>

#include "common/limits.h"
#include "common/wire.h"
#include "worker/attachment.h"
#include "worker/commit.h"

namespace shardkeep {
namespace {

absl::Status OutOfStep() {
  return Refused("some ranks are at a step, and others at a save, a load or the start of steps(). ",
                 "Make those calls alike on every rank.");
}

}  // namespace

StepDriver::StepDriver(const StepContext& context, uint64_t version)
    : context_(context),
      plan_(context.store.plan()),
      everyone_(context.generation.division().size()),
      has_parts_(context.generation.division().parts() > 1),
      arriving_(context.store.progress().tracked),
      tracked_(arriving_),
      order_(plan_.BackwardOrder()),
      version_(version),
      absence_(context.estate.kept ? Absence::kUntilResume : Absence::kNone) {}

absl::Status StepDriver::Run() {
  while (true) {
    SK_ASSIGN_OR_RETURN(const auto request, NextRequest());
    const absl::Status status = Serve(request);
    if (!status.ok() && request.has_step()) ++context_.surroundings.telemetry.steps[kAborted];
    SK_RETURN_IF_ERROR(status);
  }
}

absl::StatusOr<v1::TrainerMessage> StepDriver::NextRequest(absl::Duration patience) {
  while (true) {
    SK_ASSIGN_OR_RETURN(auto request, AwaitRequest(patience));
    if (request.has_fetch()) {
      SK_RETURN_IF_ERROR(CheckFetch(plan_, request.fetch()));
      SK_RETURN_IF_ERROR(sequencer_->Fetch(request));
    } else if (request.has_write()) {
      SK_RETURN_IF_ERROR(context_.shard().edits().Hold(std::move(*request.mutable_write())));
    } else if (request.has_track()) {
      SK_RETURN_IF_ERROR(arriving_.Apply(request.track()));
    } else if (!request.has_conclude() || request.conclude().version() == version_) {
      return request;
    }
  }
}

// A trainer may compute for any time; if it dies or freezes, the mailbox is closed.
absl::StatusOr<v1::TrainerMessage> StepDriver::AwaitRequest(absl::Duration patience) {
  Term::Requests& requests = context_.term.requests;
  while (absence_ != Absence::kNone && context_.on_gpu()) {
    auto request = requests.Pop(absl::Milliseconds(5));
    if (request.ok() || !requests.closed().ok()) return request.ok() ? request : requests.Pop({});
    SK_RETURN_IF_ERROR(sequencer_->StandBy(absence_ == Absence::kRoundPostponed));
  }
  return requests.Pop(patience);
}

absl::Status StepDriver::Serve(const v1::TrainerMessage& request) {
  if (request.has_share_bytes()) return ShareBytes();
  if (request.has_begin_round()) return BeginRound(request.begin_round());
  if (request.has_edit()) return Edit(request.edit());
  if (request.has_measure()) return Measure(request.measure());
  if (request.has_step()) return Step(request.step());
  if (request.has_open()) return AnswerOpen(context_, /*inherited=*/true, version_);
  if (request.has_resume() && context_.estate.kept) return Resume(request.resume());
  if (request.has_keep() || request.has_save() || request.has_load()) {
    SK_RETURN_IF_ERROR(Convene());
    if (request.has_keep()) return AnswerKeep(context_, request.keep());
    if (request.has_save()) return context_.estate.saver.Begin(context_, request.save(), version_);
    SK_ASSIGN_OR_RETURN(load_, StageLoad(context_, request.load()));
    return absl::OkStatus();
  }
  return Invalid("the trainer sent a message out of turn, of kind ", request.kind_case(), ".");
}

absl::Status StepDriver::Resume(const v1::Resume& resume) {
  arriving_ = tracked_ = context_.store.progress().tracked;
  absence_ = Absence::kNone;
  return AnswerResume(context_, resume, version_, *sequencer_);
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
  own.merged() = round.merged() ? 1 : 0;
  // This trainer has gone on since, and the others may not have. So the round must need nothing
  // more of its stream, which may hold collectives with them.
  if (round.again()) SK_RETURN_IF_ERROR(context_.AwaitTrainer(Plan::kStepFence));
  absence_ = Absence::kNone;
  SK_ASSIGN_OR_RETURN(const auto totals, Meet(std::move(own), round.patient()));
  if (totals) return absl::OkStatus();
  absence_ = Absence::kRoundPostponed;
  AnswerRound(/*postponed=*/true);
  return absl::OkStatus();
}

void StepDriver::AnswerRound(bool postponed) const {
  v1::WorkerMessage message;
  message.mutable_round_begun()->set_postponed(postponed);
  if (context_.on_gpu()) context_.reply(std::move(message));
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
    SK_RETURN_IF_ERROR(MeetUntilQuiet(Agenda(plan_)).status());
  }
  sum_in_use_ = !clears;
  clamped_ = clamped_ || edit.kind() == v1::Edit::KIND_CLAMP;
  context_.generation.reducer().Apply(edit, rounds_);
  return absl::OkStatus();
}

absl::Status StepDriver::Measure(const v1::Measure& measure) {
  for (const int tensor : measure.tensors()) {
    SK_RETURN_IF_ERROR(CheckIndex("a tensor in a norm", tensor, plan_.tensors()));
  }
  const bool reaches = has_parts_ && measure.reach() != v1::Measure::REACH_PART;
  Agenda own(plan_);
  own.choosing() = measure.reach() == v1::Measure::REACH_JOINT ? 1 : 0;
  SK_ASSIGN_OR_RETURN(Agenda totals,
                      reaches ? MeetAll(own, SpanOf(measure.tensors())) : MeetUntilQuiet(own));
  sum_in_use_ = true;
  v1::WorkerMessage message;
  message.mutable_norms()->set_overflow(reaches && findings_.overflow);
  message.mutable_norms()->set_joint_norm(reaches ? findings_.joint_norm : 0);
  for (int tensor = 0; tensor < plan_.tensors(); ++tensor) {
    message.mutable_norms()->add_norms(std::sqrt(totals.squares(tensor)) / plan_.trainers());
    if (totals.users(tensor) != 0) message.mutable_norms()->add_used(tensor);
  }
  context_.reply(std::move(message));
  return absl::OkStatus();
}

absl::Status StepDriver::Convene() {
  Agenda own(plan_);
  own.at_step() = 1;
  SK_RETURN_IF_ERROR(context_.AwaitTrainer(Plan::kStepFence));
  SK_ASSIGN_OR_RETURN(Agenda totals, MeetAll(own));
  return totals.committing() == 0 ? absl::OkStatus() : OutOfStep();
}

absl::Status StepDriver::Step(const v1::Step& step) {
  SK_RETURN_IF_ERROR(CheckRange("the kind of a step", step.kind(), 0, v1::Step::Kind_MAX));
  const bool counts = step.kind() == v1::Step::KIND_UPDATE;
  SK_RETURN_IF_ERROR(context_.AwaitTrainer(Plan::kStepFence));
  context_.generation.fetcher().Pause();
  SK_ASSIGN_OR_RETURN(Agenda totals, MeetForStep(step));
  sum_in_use_ = false;
  // An overflow in one part skips the step in all.
  for (int tensor = 0; tensor < plan_.tensors() && findings_.overflow; ++tensor) {
    totals.squares(tensor) = HUGE_VAL;
  }
  context_.generation.AwaitConfirmations();
  context_.estate.saver.Unpin();
  context_.generation.gate().Close(version_++);
  SK_ASSIGN_OR_RETURN(ShardStore::Progress next, ProgressAfter(step, totals));
  Commit commit(context_, step, totals, std::move(next));
  SK_ASSIGN_OR_RETURN(const v1::Decision decision,
                      commit.Decide(counts ? sequencer_->TakeWanted() : GatherSchedule::Gathers()));

  v1::WorkerMessage message;
  LearnOrder(totals, *message.mutable_stepped());
  const Outcome outcome = commit.Describe(decision, *message.mutable_stepped());
  const bool pause = message.stepped().pause();
  if (counts) {
    sequencer_->BeginStep(decision.gathers(), totals);
    expected_last_round_ = rounds_ + (rounds_ - rounds_before_step_);
    rounds_before_step_ = rounds_;
    clamped_ = false;
    const int64_t started_ns = std::exchange(step_start_ns_, NowNs());
    context_.surroundings.telemetry.EndStep(outcome, {started_ns, step_start_ns_});
  }
  context_.reply(std::move(message));
  // If word of a failure has overtaken that reply, the trainer takes its weights to be unchanged.
  SK_RETURN_IF_ERROR(context_.generation.Poll());
  SK_RETURN_IF_ERROR(commit.Apply(decision, version_));
  if (!pause) return absl::OkStatus();
  context_.generation.AwaitConfirmations();
  context_.estate.planned.emplace();
  return Aborted("the members change.");
}

absl::StatusOr<Agenda> StepDriver::MeetForStep(const v1::Step& step) {
  Agenda own(plan_);
  own.at_step() = own.committing() = 1;
  own.updating() = step.groups().empty() ? 0 : 1;
  own.resumable() = step.resumable() ? 1 : 0;
  own.clamped() = clamped_ ? 1 : 0;
  sequencer_->Review(own);
  for (int i = 0; i < step.observed_order_size(); ++i) {
    SK_RETURN_IF_ERROR(CheckIndex("a bucket", step.observed_order(i), plan_.bucket_count()));
    own.place(step.observed_order(i)) = i + 1;
  }
  if (!step.deferred()) {
    own.concluded() = own.willing() = 1;
    own.early() = step.early() ? 1 : 0;
    tracked_ = arriving_;
  }
  // This trainer may be waiting for another, which needs the new weights first. So the members
  // meet again and again, until all are ready, or one cannot wait and all are willing.
  const Deadline deadline(context_.surroundings.options.timeout);
  std::optional<Deadline> unannounced;  // For a trainer that waits in a way that we cannot see.
  for (absl::Duration patience = absl::Milliseconds(2); !deadline.passed();
       patience = std::min(2 * patience, absl::Milliseconds(50))) {
    if (own.concluded() == 0) SK_RETURN_IF_ERROR(AwaitConclusion(own, patience));
    const bool kept = context_.estate.kept;
    own.pausing() = kept && context_.surroundings.membership.job_news().change_wanted() ? 1 : 0;
    SK_ASSIGN_OR_RETURN(Agenda totals, MeetAll(own));
    if (totals.committing() != everyone_) return OutOfStep();
    if (totals.concluded() == everyone_) return totals;
    if (totals.early() == 0) continue;
    if (totals.willing() == everyone_) return totals;
    if (!unannounced) unannounced.emplace(context_.surroundings.membership.lease());
    if (unannounced->passed()) own.willing() = 1;
  }
  return Aborted("some rank has not ended its iteration within ",
                 absl::FormatDuration(deadline.length()), " of its step. Raise --timeout.");
}

absl::Status StepDriver::AwaitConclusion(Agenda& own, absl::Duration patience) {
  const absl::StatusOr<v1::TrainerMessage> request = NextRequest(patience);
  if (!request.ok())
    return context_.term.requests.closed().ok() ? absl::OkStatus() : request.status();
  if (!request->has_conclude()) return Invalid("a deferred step must be concluded first.");
  own.willing() = 1;
  own.concluded() = request->conclude().offer() ? 0 : 1;
  own.early() = request->conclude().early() ? 1 : 0;
  tracked_ = arriving_;
  return absl::OkStatus();
}

absl::StatusOr<ShardStore::Progress> StepDriver::ProgressAfter(const v1::Step& step,
                                                               Agenda& totals) {
  ShardStore::Progress next{
      .steps = context_.store.progress().steps, .exact = totals.early() == 0, .tracked = tracked_};
  if (step.kind() == v1::Step::KIND_UPDATE) ++next.steps;
  std::optional<StagedLoad> load = std::exchange(load_, std::nullopt);
  if (step.kind() != v1::Step::KIND_LOAD) return next;
  if (!load) return Invalid("no checkpoint has been read.");
  for (v1::Write& write : load->writes) {
    SK_RETURN_IF_ERROR(context_.shard().edits().Propose(std::move(write)));
  }
  next.steps = load->steps;
  return next;
}

absl::StatusOr<std::optional<Agenda>> StepDriver::Meet(Agenda own, bool patient) {
  SK_RETURN_IF_ERROR(sequencer_->BeginMeeting());
  SK_ASSIGN_OR_RETURN(std::optional<Agenda> met, sequencer_->Meet(own, patient));
  if (!met) return met;
  Agenda& totals = *met;
  const bool round = totals.with_gradients() != 0;
  if (!round) SK_RETURN_IF_ERROR(context_.term.attendance.Settle());
  if (totals.wanting_bytes() != 0) SK_RETURN_IF_ERROR(AdoptBytes());
  if (round) SK_RETURN_IF_ERROR(RunRound(own, totals));
  // A member that wants bytes is about to run another pass.
  quiet_ = !round && (quiet_ || totals.wanting_bytes() == 0);
  sequencer_->EndMeeting();
  return met;
}

absl::Status StepDriver::AdoptBytes() {
  for (int bucket = 0; bucket < plan_.bucket_count(); ++bucket) {
    if (plan_.buckets()[bucket].dtype != DType::kByte) continue;
    context_.generation.gatherer().AdoptFirstMember(bucket);
  }
  return context_.on_gpu() ? context_.Confirm() : context_.generation.gatherer().Drain();
}

absl::StatusOr<Agenda> StepDriver::MeetUntilQuiet(const Agenda& own) {
  while (true) {
    SK_ASSIGN_OR_RETURN(std::optional<Agenda> totals, Meet(own));
    if (totals && quiet_ && totals->wanting_bytes() == 0) return *std::move(totals);
  }
}

absl::StatusOr<Agenda> StepDriver::MeetAll(Agenda own, std::span<const int> chosen) {
  own.reaching() = 1;
  while (true) {
    SK_ASSIGN_OR_RETURN(Agenda totals, MeetUntilQuiet(own));
    if (has_parts_) {
      if (totals.reaching() != plan_.trainers()) continue;
      SK_ASSIGN_OR_RETURN(findings_, plenary_.Meet(totals, chosen));
    }
    if (own.at_step() == 0 && own.choosing() == 0) return totals;
    if (totals.at_step() + own.choosing() * totals.choosing() == everyone_) return totals;
  }
}

absl::Status StepDriver::RunRound(Agenda& own, Agenda& totals) {
  ++rounds_;
  std::vector<int> buckets = order_;
  std::erase_if(buckets, [&](int bucket) { return totals.senders(bucket) == 0; });
  for (const int bucket : buckets) SK_RETURN_IF_ERROR(context_.store.EnsureGradient(bucket));
  if (own.with_gradients() != 0) AnswerRound(/*postponed=*/false);
  for (const int bucket : buckets) {
    Reducer::Source source;
    std::optional<v1::WorkerMessage> receipt;
    if (own.senders(bucket) != 0) {
      SK_ASSIGN_OR_RETURN(source, AwaitBucket(bucket));
      receipt.emplace().mutable_buckets_reduced()->set_count(++buckets_received_);
    }
    source.merged = totals.merged() != 0;
    SK_RETURN_IF_ERROR(sequencer_->BeforeReduction());
    context_.generation.reducer().Reduce(bucket, source, context_.ReplyOnSuccess(receipt));
    if (receipt && sequencer_->waits_on_stream()) {
      receipt->mutable_buckets_reduced()->set_queued(true);
      context_.ReplyBehindFence(Plan::ReducedFence(buckets_received_), *std::move(receipt));
    }
    SK_RETURN_IF_ERROR(
        context_.generation.replicator().AfterReduction(bucket, rounds_ >= expected_last_round_));
  }
  return absl::OkStatus();
}

absl::StatusOr<Reducer::Source> StepDriver::AwaitBucket(int bucket) {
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
  if (ready.tensors().empty()) return Reducer::Source();
  if (ready.has_slot()) {
    SK_RETURN_IF_ERROR(CheckIndex("a slot", ready.slot(), Plan::kSlots));
    SK_RETURN_IF_ERROR(context_.FollowTrainer(Plan::GradientFence(bucket, ready.slot())));
    return Reducer::Source{.offset = plan_.slot_offset(ready.slot())};
  }
  if (!plan_.has_resident_buffers()) return Invalid("this plan's buckets need a slot.");
  SK_RETURN_IF_ERROR(context_.FollowTrainer(Plan::GradientFence(bucket, std::nullopt)));
  context_.store.NoteResidentUse(bucket);
  return Reducer::Source{.offset = plan_.buckets()[bucket].resident_offset, .resident = true};
}

void StepDriver::LearnOrder(Agenda& totals, v1::Stepped& stepped) {
  if (totals.place(order_.front()) == 0) return;
  std::stable_sort(order_.begin(), order_.end(),
                   [&](int a, int b) { return totals.place(a) < totals.place(b); });
  stepped.mutable_order()->Add(order_.begin(), order_.end());
}

}  // namespace shardkeep
