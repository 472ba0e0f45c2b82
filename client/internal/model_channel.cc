#include "client/internal/model_channel.h"

#include "common/base/limits.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {

ModelChannel::ModelChannel(std::shared_ptr<Connection> connection, const Plan& plan)
    : connection_(std::move(connection)),
      plan_(plan),
      handle_(connection_->NewHandle()),
      inbox_(connection_->Listen(handle_)) {}

void ModelChannel::Close(const absl::Status& cause) {
  if (!std::exchange(opened_, false)) return;
  v1::TrainerMessage message;
  message.mutable_close();
  if (!cause.ok()) *message.mutable_close()->mutable_cause() = ToProto(cause);
  connection_->Send(handle_, std::move(message));
  inbox_->Close(Refused("the model has been closed."));
  Fail(inbox_->closed());
}

absl::Status ModelChannel::RootCause(const absl::Status& symptom) {
  const Deadline deadline(absl::Milliseconds(connection_->worker().lease_ms()));
  ReceiveUntil([&] { return has_ended(); }, deadline).IgnoreError();
  return has_ended() && !machine_.interrupted() ? failure_ : symptom;
}

// An owner drops its shard when the model fails, and the reader may notice that first.
absl::Status ModelChannel::ExplainRead(const absl::Status& outcome) {
  return absl::IsAborted(outcome) && !machine_.kept() ? RootCause(outcome) : outcome;
}

void ModelChannel::Attach(std::shared_ptr<TrainerArena> arena, ShardVersion version) {
  arena_ = std::move(arena);
  version_ = version;
  reduced_ = queued_ = followed_ = 0;
  last_gradient_fence_ = Plan::kStepFence;
  fetches_queued_.assign(plan_.fetch_slots(), false);
  unanswered_reads_ = 0;
  weights_.assign(plan_.bucket_count(), Weights::kWhole);
  fetches_.assign(plan_.fetch_slots(), absl::OkStatus());
}

absl::StatusOr<v1::WorkerMessage> ModelChannel::Ask(v1::TrainerMessage request) {
  SK_RETURN_IF_ERROR(Prepare(request));
  Send(std::move(request));
  return AwaitAnswer();
}

absl::Status ModelChannel::PostStep(TrainerMachine::Step event, v1::Step step) {
  v1::TrainerMessage request;
  *request.mutable_step() = std::move(step);
  return Post(event, std::move(request));
}

absl::Status ModelChannel::PostKeep(v1::Keep keep) {
  v1::TrainerMessage request;
  *request.mutable_keep() = std::move(keep);
  return Post(TrainerMachine::Keep{}, std::move(request));
}

absl::Status ModelChannel::Post(const TrainerMachine::Event& event, v1::TrainerMessage request) {
  SK_RETURN_IF_ERROR(Prepare(request));
  return Dispatch(event, std::move(request)) ? absl::OkStatus() : Refused("call Restore first.");
}

absl::Status ModelChannel::Prepare(const v1::TrainerMessage& request) {
  SK_RETURN_IF_ERROR(failure_);
  // Half the limit leaves room for what the worker adds when it passes a model on.
  SK_RETURN_IF_ERROR(CheckRange("the size of the request in bytes",
                                static_cast<int64_t>(request.ByteSizeLong()), 0,
                                kMaxMessageBytes / 2));
  answer_.reset();
  if (request.has_start() || request.has_step() || request.has_share_bytes() ||
      request.has_keep() || request.has_save() || request.has_load() || request.has_query() ||
      request.has_edit() || request.has_route()) {
    arena_->Publish(Plan::kStepFence);
    SK_RETURN_IF_ERROR(CheckDevice());  // A GPU error may have lost gradients.
  }
  return absl::OkStatus();
}

bool ModelChannel::Dispatch(const TrainerMachine::Event& event, v1::TrainerMessage request) {
  const TrainerMachine::Actions actions = machine_.Handle(event);
  for (const TrainerMachine::Action& action : actions) {
    std::visit([&](auto which) { Perform(which, request); }, action);
  }
  return !actions.empty();
}

void ModelChannel::Perform(TrainerMachine::SendStep step, v1::TrainerMessage& request) {
  v1::Step& wire = *request.mutable_step();
  if (step.commit == TrainerMachine::Commit::kFlush) wire.set_kind(v1::Step::KIND_FLUSH);
  if (step.commit == TrainerMachine::Commit::kLoad) wire.set_kind(v1::Step::KIND_LOAD);
  wire.set_deferred(step.timing == TrainerMachine::Timing::kDeferred);
  wire.set_early(step.timing == TrainerMachine::Timing::kEarly);
  Send(std::move(request));
}

void ModelChannel::Perform(TrainerMachine::SendConclude conclude, v1::TrainerMessage& request) {
  request.mutable_conclude()->set_version(ToWire(version_));
  request.mutable_conclude()->set_early(conclude.early);
  Send(std::move(request));
}

void ModelChannel::Perform(TrainerMachine::SendKeep, v1::TrainerMessage& request) {
  Send(std::move(request));
}

void ModelChannel::Perform(TrainerMachine::SendResume resume, v1::TrainerMessage& request) {
  last_resume_ = resume;
  request.mutable_resume()->set_has_weights(resume.has_weights);
  request.mutable_resume()->set_has_gradients(resume.has_gradients);
  failure_.Update(Aborted("the model is being resumed."));
  held_edit_.reset();
  answer_.reset();
  arena_->Publish(Plan::kStepFence);
  Send(std::move(request));
}

void ModelChannel::Perform(TrainerMachine::AbandonSaves, v1::TrainerMessage& /*request*/) {
  for (auto& [id, saved] : saves_) {
    if (saved) continue;
    *saved.emplace().mutable_error() =
        ToProto(WithContext("the checkpoint was broken off", failure_));
  }
}

// A daemon's GPU events become invalid when it dies. The error should then name the daemon.
absl::Status ModelChannel::CheckDevice() {
  absl::Status status = arena_->device().Poll();
  return status.ok() || connection_->handoff() != nullptr ? status : RootCause(status);
}

absl::StatusOr<v1::WorkerMessage> ModelChannel::Conclude(bool early) {
  Dispatch(TrainerMachine::Conclude{early});
  return AwaitAnswer();
}

absl::StatusOr<v1::WorkerMessage> ModelChannel::AwaitAnswer() {
  const absl::Status status =
      Await([&] { return answer_.has_value(); }, connection_->NewDeadline());
  SK_RETURN_IF_ERROR(FailOnError(status));
  return *std::move(answer_);
}

// A wait cannot be retried: the group still carries the request out, and this trainer falls behind.
absl::Status ModelChannel::FailOnError(const absl::Status& status) {
  failure_.Update(absl::IsCancelled(status)
                      ? Aborted("an earlier call was interrupted, so this model cannot train on.")
                      : status);
  return status;
}

void ModelChannel::Edit(const v1::Edit& edit) {
  if (held_edit_ && held_edit_->kind() == edit.kind() && held_edit_->create() == edit.create() &&
      held_edit_->factor() == edit.factor() && held_edit_->low() == edit.low() &&
      held_edit_->high() == edit.high()) {
    held_edit_->mutable_tensors()->MergeFrom(edit.tensors());
    return;
  }
  SendHeldEdit();
  held_edit_ = edit;
}

absl::StatusOr<Gradient> ModelChannel::Spill(const Gradient& gradient, int64_t bytes) {
  const auto copy =
      arena_->Spill({static_cast<const std::byte*>(gradient.data), static_cast<size_t>(bytes)});
  failure_.Update(copy.status());  // The gradient is lost, so no step must follow.
  SK_RETURN_IF_ERROR(copy.status());
  return Gradient{copy->get(), gradient.dtype, *copy};
}

absl::StatusOr<bool> ModelChannel::BeginRound(const v1::BeginRound& round) {
  if (round.again()) arena_->Publish(Plan::kStepFence);
  round_begun_.reset();
  v1::TrainerMessage message;
  *message.mutable_begin_round() = round;
  Send(std::move(message));
  if (plan_.device() == DeviceKind::kCpu) return true;
  SK_RETURN_IF_ERROR(
      FailOnError(Await([&] { return round_begun_.has_value(); }, connection_->NewDeadline())));
  SK_RETURN_IF_ERROR(AwaitLaunches());
  return round_begun_.value_or(false);
}

absl::Status ModelChannel::AwaitLaunches() {
  if (plan_.device() == DeviceKind::kCpu || worker_is_held_up_) return absl::OkStatus();
  // The worker's own waits time out sooner than this.
  const Deadline deadline(absl::Milliseconds(4 * connection_->worker().lease_ms()));
  SK_RETURN_IF_ERROR(FailOnError(connection_->AwaitLaunches(handle_, deadline)));
  worker_is_held_up_ = deadline.passed();
  return absl::OkStatus();
}

absl::Status ModelChannel::Issue(int bucket, std::optional<int> slot,
                                 const std::vector<int>& tensors) {
  if (!tensors.empty()) arena_->Publish(last_gradient_fence_ = Plan::GradientFence(bucket, slot));
  v1::TrainerMessage message;
  v1::BucketReady& ready = *message.mutable_bucket_ready();
  ready.set_bucket(bucket);
  if (slot) ready.set_slot(*slot);
  ready.mutable_tensors()->Add(tensors.begin(), tensors.end());
  Send(std::move(message));
  return AwaitLaunches();
}

absl::StatusOr<bool> ModelChannel::AwaitReduced(uint64_t count, absl::Duration timeout) {
  const auto known = [&] { return std::max(reduced_, queued_) >= count; };
  absl::Status status =
      ReceiveWithin(timeout, last_gradient_fence_, [&] { return has_ended() || known(); });
  if (!known()) {
    if (status.ok()) return failure_;
    const bool blocking = timeout == absl::InfiniteDuration();
    if (blocking || !absl::IsDeadlineExceeded(status) || !failure_.ok()) return status;
    return false;
  }
  if (count > std::max(reduced_, followed_)) arena_->Follow(Plan::ReducedFence(followed_ = count));
  return true;
}

absl::Status ModelChannel::FollowWeights(int first_bucket, int end_bucket,
                                         std::optional<void*> stream) {
  // After a failure, weights that were queued may be garbage.
  SK_RETURN_IF_ERROR(AwaitWeights(first_bucket, end_bucket, Weights::kQueued));
  if (!failure_.ok()) return AwaitWeights(first_bucket, end_bucket);
  for (int bucket = first_bucket; bucket < end_bucket; ++bucket) {
    if (stream && weights_[bucket] != Weights::kWhole) {
      arena_->FollowOn(Plan::WeightsFence(bucket), *stream);
    } else if (weights_[bucket] == Weights::kQueued) {
      arena_->Follow(Plan::WeightsFence(bucket));
      weights_[bucket] = Weights::kFollowed;
    }
  }
  return absl::OkStatus();
}

bool ModelChannel::WeightsAreWhole() {
  for (auto message = inbox_->Pop(absl::ZeroDuration()); message.ok();
       message = inbox_->Pop(absl::ZeroDuration())) {
    Handle(*std::move(message));
  }
  return !machine_.stepping() && !is_ignored() && all_whole();
}

absl::Status ModelChannel::AwaitWeights(int first_bucket, int end_bucket, Weights least) {
  const auto there = [&] {
    return !machine_.stepping() &&
           std::all_of(weights_.begin() + first_bucket, weights_.begin() + end_bucket,
                       [&](Weights weights) { return weights >= least; });
  };
  if (machine_.deferred()) return Refused("call FinishStep first.");
  SK_RETURN_IF_ERROR(Await(there, connection_->NewDeadline()));
  // An interruption may have come during the wait, and the last step may have changed the arena.
  return is_ignored() ? failure_ : absl::OkStatus();
}

absl::Status ModelChannel::Fetch(int bucket, int slot, FetchScheduler::Mode mode) {
  const bool together = mode != FetchScheduler::Mode::kAlone && !has_ended();
  arena_->Publish(Plan::FetchFence(slot));
  fetches_[slot].reset();
  v1::TrainerMessage message;
  v1::Fetch& fetch = *message.mutable_fetch();
  fetch.set_bucket(bucket);
  fetch.set_slot(slot);
  fetch.set_version(ToWire(version_));
  fetch.set_together(together);
  fetch.set_checked(mode == FetchScheduler::Mode::kChecked);
  Send(std::move(message));
  return together ? AwaitLaunches() : absl::OkStatus();
}

absl::StatusOr<std::optional<absl::Status>> ModelChannel::AwaitFetch(int slot,
                                                                     absl::Duration timeout) {
  const bool blocking = timeout == absl::InfiniteDuration();
  absl::Status status = ReceiveWithin(timeout, Plan::FetchFence(slot),
                                      [&] { return is_ignored() || fetches_[slot].has_value(); });
  if (is_ignored()) return failure_;
  if (fetches_queued_[slot]) arena_->Follow(Plan::FetchedFence(slot));
  fetches_queued_[slot] = false;
  if (fetches_[slot]) fetches_[slot] = ExplainRead(*fetches_[slot]);
  if (status.ok() || (!blocking && absl::IsDeadlineExceeded(status))) return fetches_[slot];
  return status;
}

absl::StatusOr<v1::Values> ModelChannel::Read(v1::Read read) {
  SK_RETURN_IF_ERROR(AwaitStep());
  v1::TrainerMessage message;
  read.set_version(ToWire(version_));
  *message.mutable_read() = std::move(read);
  Send(std::move(message));
  ++unanswered_reads_;  // Any earlier ones were interrupted, and their answers come first.
  SK_RETURN_IF_ERROR(ReceiveUntil([&] { return is_ignored() || unanswered_reads_ == 0; },
                                  connection_->NewDeadline()));
  if (is_ignored()) return failure_;
  if (values_.has_error()) return ExplainRead(FromProto(values_.error()));
  return std::exchange(values_, {});
}

void ModelChannel::Change(v1::Write write) {
  v1::TrainerMessage message;
  *message.mutable_write() = std::move(write);
  Send(std::move(message));
}

absl::Status ModelChannel::AwaitStep() {
  if (machine_.deferred()) return Refused("call FinishStep first.");
  SK_RETURN_IF_ERROR(
      ReceiveUntil([&] { return !machine_.stepping(); }, connection_->NewDeadline()));
  return is_ignored() ? failure_ : absl::OkStatus();
}

absl::Status ModelChannel::Track(absl::string_view state) {
  TrackedState next = sent_;
  SK_RETURN_IF_ERROR(next.Assign(state));
  for (v1::Chunk& chunk : next.ChangesSince(sent_)) {
    v1::TrainerMessage message;
    *message.mutable_track() = std::move(chunk);
    Send(std::move(message));
  }
  sent_ = std::move(next);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<v1::Saved>> ModelChannel::AwaitSave(uint64_t id,
                                                                 absl::Duration timeout) {
  if (!saves_.contains(id)) return Invalid("no save with the id ", id, " is under way.");
  const bool blocking = timeout == absl::InfiniteDuration();
  const absl::Status status =
      ReceiveUntil([&] { return saves_[id].has_value(); },
                   blocking ? connection_->NewDeadline() : Deadline(timeout));
  if (!blocking && absl::IsDeadlineExceeded(status)) return std::nullopt;
  SK_RETURN_IF_ERROR(status);
  return std::move(saves_.extract(id).mapped());
}

absl::Status ModelChannel::AwaitInterruption() {
  const auto reported = [&] { return has_ended() && machine_.link() != Link::kPausing; };
  SK_RETURN_IF_ERROR(ReceiveUntil(reported, connection_->NewDeadline()));
  return machine_.interrupted() ? absl::OkStatus() : failure_;
}

absl::StatusOr<v1::Resumed> ModelChannel::Resume(bool keep_edits) {
  if (!failure_.ok() && !machine_.interrupted()) return failure_;
  if (machine_.link() == Link::kPausing) SK_RETURN_IF_ERROR(AwaitInterruption());
  Dispatch(TrainerMachine::Resume{.keep_edits = keep_edits, .weights_whole = all_whole()});
  const auto answered = [&] { return machine_.link() != Link::kResuming; };
  SK_RETURN_IF_ERROR(ReceiveUntil(answered, connection_->NewDeadline()));
  if (machine_.state() != TrainerState::kRemoved) SK_RETURN_IF_ERROR(failure_);
  sent_ = received_;
  return answer_->resumed();
}

void ModelChannel::Send(v1::TrainerMessage message) {
  if (!inbox_->closed().ok()) return;
  SendHeldEdit();
  opened_ = true;
  connection_->Send(handle_, std::move(message));
}

void ModelChannel::SendHeldEdit() {
  if (!held_edit_) return;
  v1::TrainerMessage message;
  *message.mutable_edit() = *std::exchange(held_edit_, std::nullopt);
  connection_->Send(handle_, std::move(message));
}

absl::Status ModelChannel::Await(const std::function<bool()>& done, const Deadline& deadline) {
  SK_RETURN_IF_ERROR(ReceiveUntil([&] { return has_ended() || done(); }, deadline));
  return done() ? absl::OkStatus() : failure_;
}

absl::Status ModelChannel::ReceiveUntil(const std::function<bool()>& done,
                                        const Deadline& deadline) {
  while (!done()) {
    auto message = inbox_->Pop(absl::ZeroDuration());
    if (absl::IsDeadlineExceeded(message.status())) {
      message = connection_->Receive(*inbox_, deadline);
    }
    if (!message.ok()) {
      if (!inbox_->closed().ok()) Fail(inbox_->closed());
      return message.status();
    }
    Handle(*std::move(message));
  }
  return absl::OkStatus();
}

absl::Status ModelChannel::ReceiveWithin(absl::Duration timeout, int fence,
                                         const std::function<bool()>& done) {
  const Deadline longest = connection_->NewDeadline();
  if (timeout == absl::InfiniteDuration()) return ReceiveUntil(done, longest);
  // The GPU may have seconds of our own work queued, which must not count against a peer.
  while (timeout > absl::ZeroDuration() && !longest.passed()) {
    absl::Status status = ReceiveUntil(done, Deadline(absl::ZeroDuration()));
    if (!absl::IsDeadlineExceeded(status)) return status;
    if (arena_->HasReached(fence)) break;
    status = ReceiveUntil(done, Deadline(absl::Milliseconds(200)));
    if (!absl::IsDeadlineExceeded(status)) return status;
  }
  return ReceiveUntil(done, Deadline(timeout));
}

void ModelChannel::Handle(v1::WorkerMessage message) {
  if (message.has_fetched()) {
    const v1::Fetched& fetched = message.fetched();
    fetches_.at(fetched.slot()) =
        fetched.has_error() ? FromProto(fetched.error()) : absl::OkStatus();
    fetches_queued_.at(fetched.slot()) = fetched.queued();
  } else if (message.has_values()) {
    values_ = std::move(*message.mutable_values());
    --unanswered_reads_;
  } else if (message.has_saved()) {
    if (saves_.contains(message.saved().id())) saves_[message.saved().id()] = message.saved();
  } else if (message.has_tracked()) {
    received_.Apply(message.tracked()).IgnoreError();  // The worker sends only valid chunks.
  } else if (message.has_failed()) {
    Fail(FromProto(message.failed()));
  } else if (message.has_interrupted()) {
    if (!has_ended() || machine_.interrupted()) failure_ = Aborted(message.interrupted().cause());
    Dispatch(TrainerMachine::Interrupted{});
  } else if (message.has_resumed() && machine_.link() == Link::kResuming) {
    HandleResumed(std::move(message));
  } else if (!has_ended()) {  // Other messages are ignored after a failure.
    HandleAnswer(std::move(message));
  }
}

void ModelChannel::HandleResumed(v1::WorkerMessage message) {
  if (const v1::Resumed& resumed = message.resumed(); resumed.dismissed()) {
    failure_ = Aborted("this member has left the job.");
    Dispatch(TrainerMachine::Dismissed{});
  } else {
    failure_ = absl::OkStatus();
    Dispatch(TrainerMachine::Resumed{resumed.opened().steps()});
  }
  answer_ = std::move(message);
}

void ModelChannel::HandleAnswer(v1::WorkerMessage message) {
  if (message.has_buckets_reduced()) {
    (message.buckets_reduced().queued() ? queued_ : reduced_) = message.buckets_reduced().count();
  } else if (message.has_round_begun()) {
    round_begun_ = !message.round_begun().postponed();
  } else if (message.has_weights_ready()) {
    weights_.at(message.weights_ready().bucket()) = Weights::kWhole;
  } else if (message.has_weights_queued()) {
    weights_.at(message.weights_queued().bucket()) = Weights::kQueued;
  } else {
    if (message.has_stepped()) {
      const v1::Stepped& stepped = message.stepped();
      for (const int bucket : stepped.buckets_in_flight()) weights_.at(bucket) = Weights::kInFlight;
      version_ = Next(version_);
      Dispatch(TrainerMachine::Stepped{.steps = stepped.steps(),
                                       .refused = stepped.has_refusal(),
                                       .early = stepped.early(),
                                       .pause = stepped.pause()});
    } else if (message.has_kept()) {
      Dispatch(TrainerMachine::Kept{.refused = message.kept().has_refusal()});
    } else if (message.opened().inherited()) {
      Dispatch(TrainerMachine::Inherited{message.opened().steps()});
    }
    if (has_ended()) failure_ = Aborted("the model goes on in another generation. Resume it.");
    worker_is_held_up_ = false;
    answer_ = std::move(message);
  }
}

void ModelChannel::Fail(const absl::Status& status) {
  if (has_ended() && !machine_.interrupted()) return;  // The first permanent failure is the cause.
  failure_ = status;
  Dispatch(TrainerMachine::Failed{});
}

}  // namespace shardkeep
