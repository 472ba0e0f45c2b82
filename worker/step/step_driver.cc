#include "worker/step/step_driver.h"

#include <algorithm>
#include <cmath>

#include "common/base/limits.h"
#include "common/sharding/wire.h"
#include "worker/state/claims.h"
#include "worker/step/commit.h"
#include "worker/step/cpu_sequencer.h"
#include "worker/step/gpu_sequencer.h"
#include "worker/step/keep.h"
#include "worker/step/queries.h"

namespace shardkeep {
namespace {

absl::Status OutOfStep() {
  return Refused(
      "some ranks are at a step, and others at a save, a load, another optimizer or the start of "
      "steps(). ",
      "Make those calls alike on every rank.");
}

absl::Status CheckEdit(const Plan& plan, const v1::Edit& edit) {
  SK_RETURN_IF_ERROR(
      CheckRange("the kind of an edit", edit.kind(), v1::Edit::KIND_DROP, v1::Edit::Kind_MAX));
  for (const int tensor : edit.tensors()) {
    SK_RETURN_IF_ERROR(CheckIndex("a tensor in an edit", tensor, plan.tensors()));
  }
  if (edit.kind() != v1::Edit::KIND_WRITE) return absl::OkStatus();
  SK_RETURN_IF_ERROR(CheckRange("the number of tensors in a write", edit.tensors_size(), 1, 1));
  const Placement& placement = plan.placement(edit.tensors(0));
  SK_RETURN_IF_ERROR(CheckRange("the tensor's bucket", edit.bucket(), placement.first_bucket,
                                placement.end_bucket - 1));
  if (IsFloat(plan.buckets()[edit.bucket()].dtype)) return absl::OkStatus();
  return Invalid("bytes have no gradient.");
}

}  // namespace

StepDriver::StepDriver(const WorkerOptions& options, const Membership& membership,
                       Telemetry& telemetry, ModelState& model, GenerationScope& scope,
                       const TrainerEndpoint& trainer, ShardVersion version)
    : options_(options),
      membership_(membership),
      telemetry_(telemetry),
      model_(model),
      scope_(scope),
      plane_(*scope.data_plane()),
      trainer_(trainer),
      plan_(plane_.plan()),
      everyone_(plane_.members().division().size()),
      has_parts_(plane_.members().division().parts() > 1),
      members_(std::make_shared<ModelMembers>(plane_.members())),
      arriving_(plane_.store().progress().tracked),
      tracked_(arriving_),
      order_(plan_.BackwardOrder()),
      version_(version),
      absence_(model_.kept ? Absence::kUntilResume : Absence::kNone) {}

std::unique_ptr<Sequencer> StepDriver::NewSequencer() const {
  if (!plane_.on_gpu())
    return std::make_unique<CpuSequencer>(plane_, scope_.exit_barrier, trainer_);
  return std::make_unique<GpuSequencer>(plane_, scope_.exit_barrier, trainer_, telemetry_.timeline,
                                        membership_.lease(), options_.timeout);
}

absl::StatusOr<PlannedEnd> StepDriver::Run() {
  OfferWeights();
  while (!end_) {
    telemetry_.committed_steps = plane_.store().progress().steps;
    SK_ASSIGN_OR_RETURN(const auto request, NextRequest());
    const absl::Status status = Serve(request);
    if (!status.ok() && request.has_step()) ++telemetry_.steps[kAborted];
    SK_RETURN_IF_ERROR(status);
  }
  return *end_;
}

absl::StatusOr<v1::TrainerMessage> StepDriver::NextRequest(absl::Duration timeout) {
  while (true) {
    SK_ASSIGN_OR_RETURN(auto request, AwaitRequest(timeout));
    if (request.has_fetch()) {
      SK_RETURN_IF_ERROR(CheckFetch(plan_, request.fetch()));
      SK_RETURN_IF_ERROR(sequencer_->Fetch(request));
    } else if (request.has_write()) {
      SK_RETURN_IF_ERROR(plane_.shard().pending_writes().Hold(std::move(*request.mutable_write())));
    } else if (request.has_track()) {
      SK_RETURN_IF_ERROR(arriving_.Apply(request.track()));
    } else if (!request.has_conclude() || request.conclude().version() == ToWire(version_)) {
      return request;
    }
  }
}

absl::StatusOr<v1::TrainerMessage> StepDriver::AwaitRequest(absl::Duration timeout) {
  while (absence_ != Absence::kNone && plane_.on_gpu()) {
    auto request = trainer_.Receive(absl::Milliseconds(5));
    if (request.ok() || !trainer_.closed().ok())
      return request.ok() ? request : trainer_.Receive({});
    SK_RETURN_IF_ERROR(sequencer_->StandBy(absence_ == Absence::kRoundPostponed));
  }
  return trainer_.Receive(timeout);
}

absl::Status StepDriver::Serve(const v1::TrainerMessage& request) {
  if (request.has_share_bytes()) return ShareBytes();
  if (request.has_begin_round()) return BeginRound(request.begin_round());
  if (request.has_edit()) return Edit(request.edit());
  if (request.has_measure()) return Measure(request.measure());
  if (request.has_query()) return Query(request.query());
  if (request.has_retract()) return Retract();
  if (request.has_route()) return Route(request.route());
  if (request.has_step()) return Step(request.step());
  if (request.has_open()) return handover_.AnswerOpen(/*inherited=*/true, version_);
  if (request.has_resume() && model_.kept) return Resume(request.resume());
  if (request.has_keep() || request.has_save() || request.has_load()) {
    SK_RETURN_IF_ERROR(SyncOutsideStep());
    if (request.has_keep()) {
      model_.publisher.Withdraw();
      SK_ASSIGN_OR_RETURN(
          end_, AnswerKeep(request.keep(), options_, telemetry_, model_, plane_, trainer_));
      OfferWeights();
      return absl::OkStatus();
    }
    if (request.has_save())
      return model_.BeginSave(request.save(), scope_, version_, trainer_.reply());
    return Load(request.load());
  }
  return Invalid("the trainer sent a message out of turn, of kind ", request.kind_case(), ".");
}

absl::Status StepDriver::Resume(const v1::Resume& resume) {
  arriving_ = tracked_ = plane_.store().progress().tracked;
  absence_ = Absence::kNone;
  return handover_.AnswerResume(resume, version_, *sequencer_);
}

absl::Status StepDriver::Load(const v1::Load& load) {
  SK_ASSIGN_OR_RETURN(load_, StageLoad(load, model_.spec, plane_.members(), plane_.store(),
                                       std::bind_front(&DataPlane::VoteAmongAll, &plane_)));
  v1::WorkerMessage message;
  *message.mutable_loaded() = load_->loaded;
  if (load_->loaded.has_error()) load_.reset();
  if (load_) trainer_.SendTracked(load_->tracked);
  trainer_.Send(std::move(message));
  return absl::OkStatus();
}

absl::Status StepDriver::ShareBytes() {
  SyncHeader own(plan_);
  own.wanting_bytes() = 1;
  SK_RETURN_IF_ERROR(trainer_.AwaitFence(Plan::kStepFence));
  SK_RETURN_IF_ERROR(Sync(std::move(own)).status());
  trainer_.SendDone();
  return absl::OkStatus();
}

absl::Status StepDriver::BeginRound(const v1::BeginRound& round) {
  SyncHeader own(plan_);
  own.with_gradients() = 1;
  for (const int bucket : round.buckets()) {
    SK_RETURN_IF_ERROR(CheckIndex("a bucket", bucket, plan_.bucket_count()));
    if (!IsFloat(plan_.buckets()[bucket].dtype)) return Invalid("bytes have no gradient.");
    own.senders(bucket) = 1;
  }
  own.merged() = round.merged() ? 1 : 0;
  // This trainer has gone on since it postponed the round, and the others may not have. So the
  // round must need nothing more of its stream, which may hold collectives with them.
  if (round.again()) SK_RETURN_IF_ERROR(trainer_.AwaitFence(Plan::kStepFence));
  absence_ = Absence::kNone;
  SK_ASSIGN_OR_RETURN(const auto totals, Sync(std::move(own), round.blocking()));
  if (totals) return absl::OkStatus();
  absence_ = Absence::kRoundPostponed;
  AnswerRound(/*postponed=*/true);
  return absl::OkStatus();
}

void StepDriver::AnswerRound(bool postponed) const {
  v1::WorkerMessage message;
  message.mutable_round_begun()->set_postponed(postponed);
  if (plane_.on_gpu()) trainer_.Send(std::move(message));
}

absl::Status StepDriver::Edit(const v1::Edit& edit) {
  SK_RETURN_IF_ERROR(CheckEdit(plan_, edit));
  const v1::Edit::Kind kind = edit.kind();
  const bool clears = kind == v1::Edit::KIND_DROP || kind == v1::Edit::KIND_ZERO;
  const bool writes = kind == v1::Edit::KIND_WRITE;
  if (writes) {
    SK_RETURN_IF_ERROR(trainer_.AwaitFence(Plan::kStepFence));
    SK_RETURN_IF_ERROR(plane_.store().EnsureGradient(edit.bucket()));
  }
  // An edit is meant for the whole sum, so members with more backward passes finish those first.
  // A member that has run none does not know of theirs, and so asks, unless it is only clearing.
  // One that changes what is stored also waits for the members that have yet to read it.
  SyncHeader own(plan_);
  own.clearing() = clears ? 1 : 0;
  if (writes || kind == v1::Edit::KIND_CLAMP) {
    own.rewriting() = 1;
    SK_RETURN_IF_ERROR(SyncUntilRead(own).status());
    clamped_ = true;
  } else if (kind != v1::Edit::KIND_DISOWN && (!quiet_ || (!clears && !sum_in_use_))) {
    SK_RETURN_IF_ERROR(SyncUntilQuiet(own).status());
  }
  sum_in_use_ = !clears && kind != v1::Edit::KIND_DISOWN;
  if (kind == v1::Edit::KIND_SCALE) ++scalings_;
  plane_.reducer().Apply(edit, rounds_);
  if (!writes) return absl::OkStatus();
  SK_RETURN_IF_ERROR(plane_.gatherer().Drain());
  trainer_.SendDone();
  return absl::OkStatus();
}

absl::Status StepDriver::Measure(const v1::Measure& measure) {
  for (const int tensor : measure.tensors()) {
    SK_RETURN_IF_ERROR(CheckIndex("a tensor in a norm", tensor, plan_.tensors()));
  }
  const bool of_all_parts = has_parts_ && measure.reach() != v1::Measure::REACH_PART;
  SyncHeader own(plan_);
  own.joint_norm() = measure.reach() == v1::Measure::REACH_JOINT ? 1 : 0;
  SK_ASSIGN_OR_RETURN(SyncHeader totals, of_all_parts ? SyncAllParts(own, SpanOf(measure.tensors()))
                                                      : SyncUntilQuiet(own));
  sum_in_use_ = true;
  v1::WorkerMessage message;
  message.mutable_norms()->set_overflow(of_all_parts && findings_.overflow);
  message.mutable_norms()->set_joint_norm(of_all_parts ? findings_.joint_norm : 0);
  for (int tensor = 0; tensor < plan_.tensors(); ++tensor) {
    message.mutable_norms()->add_norms(std::sqrt(totals.squares(tensor)) / plan_.trainers());
    if (totals.users(tensor) != 0) message.mutable_norms()->add_used(tensor);
  }
  const bool scaled_alike =
      totals.squared_scalings() * plan_.trainers() == totals.scalings() * totals.scalings();
  if (!scaled_alike && !of_all_parts) {
    v1::Query query;
    query.set_statistic(v1::Query::STATISTIC_SQUARES);
    SK_ASSIGN_OR_RETURN(const v1::WorkerMessage answer, Ask(query));
    std::ranges::transform(answer.statistics().values(),
                           message.mutable_norms()->mutable_norms()->begin(),
                           [](double squares) { return std::sqrt(squares); });
  }
  trainer_.Send(std::move(message));
  return absl::OkStatus();
}

absl::Status StepDriver::Query(const v1::Query& query) {
  SK_RETURN_IF_ERROR(CheckQuery(plan_, query));
  SK_RETURN_IF_ERROR(trainer_.AwaitFence(Plan::kStepFence));
  SK_ASSIGN_OR_RETURN(v1::WorkerMessage answer, Ask(query));
  trainer_.Send(std::move(answer));
  return absl::OkStatus();
}

absl::StatusOr<v1::WorkerMessage> StepDriver::Ask(const v1::Query& query) {
  SyncHeader own(plan_);
  own.querying() = 1;
  sum_in_use_ = true;
  SK_RETURN_IF_ERROR(SyncUntilQuiet(own, &query).status());
  return std::move(answer_);
}

absl::Status StepDriver::Retract() {
  SyncHeader own(plan_);
  own.clearing() = own.retracting() = 1;
  SK_ASSIGN_OR_RETURN(SyncHeader totals, SyncUntilQuiet(own));
  v1::WorkerMessage message;
  message.mutable_retraction()->set_alone(totals.clearing() != plan_.trainers());
  trainer_.Send(std::move(message));
  return absl::OkStatus();
}

absl::Status StepDriver::Route(const v1::Route& route) {
  SK_RETURN_IF_ERROR(trainer_.AwaitFence(Plan::kStepFence));
  v1::WorkerMessage message;
  message.mutable_routed();
  if (route.has_digest()) {
    SyncHeader own(plan_);
    own.routing() = 1;
    SK_ASSIGN_OR_RETURN(SyncHeader totals, SyncUntilRead(own));
    if (totals.routing() != plan_.trainers()) return OutOfStep();
    v1::Ballot ballot = Claiming("the tensors that the optimizer updates",
                                 absl::StrCat("digest ", absl::Hex(route.digest())),
                                 "Build the same optimizers, and step them in the same order.");
    ClaimGroups(route.groups(), ballot);
    SK_ASSIGN_OR_RETURN(const v1::Decision decision, plane_.VoteInPart(std::move(ballot)));
    if (decision.has_refusal()) *message.mutable_routed()->mutable_refusal() = decision.refusal();
  }
  if (!message.routed().has_refusal()) {
    const std::vector<v1::Leg> legs(route.legs().begin(), route.legs().end());
    // Only a kept model must be able to go back, so any other saves the memory for that.
    if (route.scatter() && !model_.kept) {
      scattered_in_place_ = true;
      plane_.fetcher().Pause();
      BeforeShardChanges();
    }
    const bool staged = model_.kept || plane_.shard().has_private_weights();
    SK_RETURN_IF_ERROR(route.scatter() ? router_.Scatter(legs, staged) : router_.Gather(legs));
    if (route.last()) SK_RETURN_IF_ERROR(plane_.AwaitCollectives());
  }
  trainer_.Send(std::move(message));
  return absl::OkStatus();
}

absl::Status StepDriver::SyncOutsideStep() {
  SyncHeader own(plan_);
  own.at_step() = 1;
  SK_RETURN_IF_ERROR(trainer_.AwaitFence(Plan::kStepFence));
  SK_ASSIGN_OR_RETURN(SyncHeader totals, SyncAllParts(own));
  return totals.committing() == 0 ? absl::OkStatus() : OutOfStep();
}

absl::Status StepDriver::Step(const v1::Step& step) {
  SK_RETURN_IF_ERROR(CheckRange("the kind of a step", step.kind(), 0, v1::Step::Kind_MAX));
  SK_RETURN_IF_ERROR(CheckRange("the number of steps", step.steps(), 0, kMaxElements));
  for (const int tensor : step.written()) {
    SK_RETURN_IF_ERROR(CheckIndex("a written tensor", tensor, plan_.tensors()));
  }
  const bool counts = step.kind() == v1::Step::KIND_UPDATE && !step.continues();
  const bool arenas_alike =
      !std::exchange(scattered_in_place_, false) && step.kind() != v1::Step::KIND_LOAD;
  SK_RETURN_IF_ERROR(trainer_.AwaitFence(Plan::kStepFence));
  plane_.fetcher().Pause();
  SK_ASSIGN_OR_RETURN(SyncHeader totals, SyncForStep(step));
  sum_in_use_ = false;
  scalings_ = 0;
  // An overflow in one part skips the step in all.
  for (int tensor = 0; tensor < plan_.tensors() && findings_.overflow; ++tensor) {
    totals.squares(tensor) = HUGE_VAL;
  }
  plane_.AwaitConfirmations();
  BeforeShardChanges();
  // Subscribers must not see what the trainer writes between two commits.
  if (Shard& shard = plane_.shard();
      model_.publisher.has_readers() && !shard.has_private_weights() && !model_.kept) {
    SK_RETURN_IF_ERROR(plane_.gatherer().Drain());
    shard.Drain();
    shard.UsePrivateWeights().ok() ? shard.TakeArenaWeights() : shard.UseArenaWeights();
  }
  plane_.shard().reader().Close(std::exchange(version_, Next(version_)));
  SK_ASSIGN_OR_RETURN(ShardStore::Progress next, ProgressAfter(step, totals));
  Commit commit(options_, telemetry_.timeline, model_, scope_, trainer_, step, totals,
                std::move(next));
  SK_ASSIGN_OR_RETURN(
      const v1::Decision decision,
      commit.Decide(counts ? sequencer_->TakeWanted() : GatherSchedule::Gathers(), arenas_alike));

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
    telemetry_.EndStep(outcome, {started_ns, step_start_ns_});
  }
  trainer_.Send(std::move(message));
  // If a failure has overtaken that reply, the trainer assumes that its weights are unchanged.
  SK_RETURN_IF_ERROR(plane_.Poll());
  SK_RETURN_IF_ERROR(commit.Apply(decision, version_));
  mid_step_ = step.partial();
  OfferWeights();
  if (!pause) return absl::OkStatus();
  plane_.AwaitConfirmations();
  end_ = EndFor("the members change.");
  return absl::OkStatus();
}

void StepDriver::BeforeShardChanges() {
  model_.saver.Unpin();
  model_.publisher.Withdraw();
}

void StepDriver::OfferWeights() {
  const ShardStore::Progress& progress = plane_.store().progress();
  if (mid_step_ || !progress.exact) return;
  model_.publisher.Offer({plane_.shards().own, members_, version_, progress.steps,
                          model_.kept ? std::optional(progress.tracked) : std::nullopt},
                         /*exposed=*/!plane_.shard().has_private_weights());
}

absl::StatusOr<SyncHeader> StepDriver::SyncForStep(const v1::Step& step) {
  SyncHeader own(plan_);
  own.at_step() = own.committing() = 1;
  own.updating() = step.groups().empty() ? 0 : 1;
  own.resumable() = step.resumable() ? 1 : 0;
  own.clamped() = clamped_ ? 1 : 0;
  own.writing() = step.written().empty() ? 0 : 1;
  sequencer_->Review(own);
  for (int i = 0; i < step.observed_order_size(); ++i) {
    SK_RETURN_IF_ERROR(CheckIndex("a bucket", step.observed_order(i), plan_.bucket_count()));
    own.place(step.observed_order(i)) = i + 1;
  }
  if (!step.deferred()) {
    own.concluded() = 1;
    own.early() = step.early() ? 1 : 0;
    tracked_ = arriving_;
  }
  // This trainer may be waiting for another, which needs the new weights first. So the members sync
  // repeatedly, until all have ended their iteration or one cannot wait.
  const Deadline deadline(options_.timeout);
  for (absl::Duration timeout = absl::Milliseconds(2); !deadline.passed();
       timeout = std::min(2 * timeout, absl::Milliseconds(50))) {
    if (own.concluded() == 0) SK_RETURN_IF_ERROR(AwaitConclusion(own, timeout));
    own.pausing() = model_.kept && membership_.job_view().change_wanted() ? 1 : 0;
    SK_ASSIGN_OR_RETURN(SyncHeader totals, SyncAllParts(own));
    if (totals.committing() != everyone_) return OutOfStep();
    if (totals.concluded() == everyone_ || totals.early() != 0) return totals;
  }
  return Aborted("some rank has not ended its iteration within ",
                 absl::FormatDuration(deadline.length()), " of its step. Raise --timeout.");
}

absl::Status StepDriver::AwaitConclusion(SyncHeader& own, absl::Duration timeout) {
  const absl::StatusOr<v1::TrainerMessage> request = NextRequest(timeout);
  if (!request.ok()) return trainer_.closed().ok() ? absl::OkStatus() : request.status();
  if (!request->has_conclude()) return Invalid("a deferred step must be concluded first.");
  own.concluded() = 1;
  own.early() = request->conclude().early() ? 1 : 0;
  tracked_ = arriving_;
  return absl::OkStatus();
}

absl::StatusOr<ShardStore::Progress> StepDriver::ProgressAfter(const v1::Step& step,
                                                               SyncHeader& totals) {
  ShardStore::Progress next{
      .steps = plane_.store().progress().steps, .exact = totals.early() == 0, .tracked = tracked_};
  if (step.kind() == v1::Step::KIND_UPDATE && !step.continues()) ++next.steps;
  if (step.has_steps()) next.steps = step.steps();
  std::optional<StagedLoad> load = std::exchange(load_, std::nullopt);
  if (step.kind() != v1::Step::KIND_LOAD) return next;
  if (!load) return Invalid("no checkpoint has been read.");
  for (v1::Write& write : load->writes) {
    SK_RETURN_IF_ERROR(plane_.shard().pending_writes().Propose(std::move(write)));
  }
  next.steps = load->loaded.steps();
  return next;
}

absl::StatusOr<std::optional<SyncHeader>> StepDriver::Sync(SyncHeader own, bool blocking) {
  SK_RETURN_IF_ERROR(sequencer_->BeginSync());
  SK_ASSIGN_OR_RETURN(std::optional<SyncHeader> summed, sequencer_->Sync(own, blocking));
  if (!summed) return summed;
  SyncHeader& totals = *summed;
  const bool round = totals.with_gradients() != 0;
  if (!round) SK_RETURN_IF_ERROR(scope_.exit_barrier.Settle());
  if (totals.wanting_bytes() != 0) SK_RETURN_IF_ERROR(AdoptBytes());
  if (round) SK_RETURN_IF_ERROR(RunRound(own, totals));
  // A member that wants the byte tensors is about to run another pass.
  quiet_ = !round && (quiet_ || totals.wanting_bytes() == 0);
  sequencer_->EndSync();
  return summed;
}

absl::Status StepDriver::AdoptBytes() {
  for (int bucket = 0; bucket < plan_.bucket_count(); ++bucket) {
    if (plan_.buckets()[bucket].dtype != DType::kByte) continue;
    plane_.gatherer().AdoptFirstMember(bucket);
  }
  return plane_.AwaitCollectives();
}

absl::StatusOr<SyncHeader> StepDriver::SyncUntilQuiet(SyncHeader own, const v1::Query* query) {
  own.scalings() = static_cast<double>(scalings_);
  own.squared_scalings() = own.scalings() * own.scalings();
  while (true) {
    SK_ASSIGN_OR_RETURN(std::optional<SyncHeader> totals, Sync(own));
    if (!totals || !quiet_ || totals->wanting_bytes() != 0) continue;
    // The sum is about to change, so only those who retract go on.
    if (totals->retracting() != 0 && totals->clearing() != plan_.trainers()) {
      if (own.retracting() != 0) return *std::move(totals);
      continue;
    }
    if (totals->querying() != 0) {
      SK_ASSIGN_OR_RETURN(answer_, AnswerQueries(plane_, router_, query));
    }
    return *std::move(totals);
  }
}

absl::StatusOr<SyncHeader> StepDriver::SyncUntilRead(const SyncHeader& own) {
  for (const Deadline deadline(options_.timeout); !deadline.passed();) {
    SK_ASSIGN_OR_RETURN(SyncHeader totals, SyncUntilQuiet(own));
    const double done = totals.rewriting() + totals.routing() + totals.at_step();
    if (done == plan_.trainers()) return totals;
  }
  return Aborted("some rank is still reading gradients after ",
                 absl::FormatDuration(options_.timeout),
                 ", while others wait to change them. Edit them alike on every rank.");
}

absl::StatusOr<SyncHeader> StepDriver::SyncAllParts(SyncHeader own, std::span<const int> chosen) {
  own.cross_stage() = 1;
  while (true) {
    SK_ASSIGN_OR_RETURN(SyncHeader totals, SyncUntilQuiet(own));
    if (has_parts_) {
      if (totals.cross_stage() != plan_.trainers()) continue;
      SK_ASSIGN_OR_RETURN(findings_, cross_stage_sync_.Sync(totals, chosen));
    }
    if (own.at_step() == 0 && own.joint_norm() == 0) return totals;
    if (totals.at_step() + own.joint_norm() * totals.joint_norm() == everyone_) return totals;
  }
}

absl::Status StepDriver::RunRound(SyncHeader& own, SyncHeader& totals) {
  ++rounds_;
  std::vector<int> buckets = order_;
  std::erase_if(buckets, [&](int bucket) { return totals.senders(bucket) == 0; });
  for (const int bucket : buckets) SK_RETURN_IF_ERROR(plane_.store().EnsureGradient(bucket));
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
    plane_.reducer().Reduce(bucket, source, trainer_.SendOnSuccess(receipt));
    if (receipt && sequencer_->waits_on_stream()) {
      receipt->mutable_buckets_reduced()->set_queued(true);
      trainer_.SendBehindFence(Plan::ReducedFence(buckets_received_), *std::move(receipt));
    }
    SK_RETURN_IF_ERROR(plane_.replicator().AfterReduction(bucket, rounds_ >= expected_last_round_));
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
    plane_.store().tensor(tensor).has_gradient = true;
  }
  if (ready.tensors().empty()) return Reducer::Source();
  if (ready.has_slot()) {
    SK_RETURN_IF_ERROR(CheckIndex("a slot", ready.slot(), Plan::kSlots));
    SK_RETURN_IF_ERROR(trainer_.FollowFence(Plan::GradientFence(bucket, ready.slot())));
    return Reducer::Source{.offset = plan_.slot_offset(ready.slot())};
  }
  if (!plan_.has_resident_buffers()) return Invalid("this plan's buckets need a slot.");
  SK_RETURN_IF_ERROR(trainer_.FollowFence(Plan::GradientFence(bucket, std::nullopt)));
  plane_.store().NoteResidentUse(bucket);
  return Reducer::Source{.offset = plan_.buckets()[bucket].resident_offset, .resident = true};
}

void StepDriver::LearnOrder(SyncHeader& totals, v1::Stepped& stepped) {
  if (totals.place(order_.front()) == 0) return;
  std::stable_sort(order_.begin(), order_.end(),
                   [&](int a, int b) { return totals.place(a) < totals.place(b); });
  stepped.mutable_order()->Add(order_.begin(), order_.end());
}

}  // namespace shardkeep
