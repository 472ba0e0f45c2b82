#include "worker/protocol/worker_machine.h"

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {
namespace {

// Aborting the collectives of a large job may take about this long.
constexpr int kLeasesForSlowPeers = 6;

}  // namespace

WorkerMachine::WorkerMachine(const Settings& settings, ShardLifecycle& lifecycle)
    : settings_(settings),
      lifecycle_(lifecycle),
      state_(holds_shards() ? State::kRunning : State::kReporting),
      trainer_(holds_shards() ? Trainer::kAttached : Trainer::kAbsent),
      generation_(lifecycle.stored_generation()) {}

WorkerMachine::Actions WorkerMachine::Handle(const Event& event) {
  if (state_ == State::kEnded) return {};
  const Actions actions = std::visit([this](const auto& each) { return On(each); }, event);
  Proceed();
  return actions;
}

void WorkerMachine::Proceed() {
  if (state_ == State::kRunning) return;  // Its generation must end first.
  // Without anyone to restart a process, there is nothing to ask the coordinator for.
  if (policy_.unsupervised() && !urgency().empty()) Stop(urgency());
  if (!holds_shards() && !stop_reason_.empty()) End(Aborted(stop_reason_, " The job stops."));
  if (!holds_shards() && !exit_reason_.empty()) End(Aborted(exit_reason_));
  if (!ending_.ok()) {
    state_ = State::kEnded;
  } else if (!stop_reason_.empty()) {
    state_ = State::kStopping;
  }
}

void WorkerMachine::Stop(const std::string& reason) {
  if (stop_reason_.empty()) stop_reason_ = reason.empty() ? "the job was told to stop." : reason;
}

void WorkerMachine::End(const absl::Status& reason) { ending_.Update(reason); }

std::string WorkerMachine::urgency() const {
  if (!holds_shards()) return "";
  return failure_.ok() ? exit_reason_ : ToProto(failure_).message();
}

bool WorkerMachine::must_halt() const {
  return !ending_.ok() || !stop_reason_.empty() || !urgency().empty();
}

v1::RecoverRequest WorkerMachine::request() const {
  v1::RecoverRequest request;
  request.mutable_model()->set_id(ToWire(settings_.model));
  request.mutable_model()->set_generation(generation_);
  request.set_offer_id(ToWire(settings_.offer_id));
  if (fault_) {
    *request.mutable_fault() = *fault_;
  } else if (state_ == State::kReady) {
    request.mutable_ready()->set_steps(holds_shards() ? lifecycle_.Held().back()->steps() : 0);
  } else {
    v1::RecoverRequest::CommitReport& report = *request.mutable_commit_report();
    report.set_commit_id(ToWire(lifecycle_.seen()));
    report.set_final_commit_id(ToWire(lifecycle_.last_final()));
    if (const auto shards = lifecycle_.current()) report.set_steps(shards->steps());
    report.set_joins(trainer_ == Trainer::kAttached);
    if (trainer_ == Trainer::kCrashed) report.set_crash(crash_);
    if (!failure_.ok()) report.set_failure(ToProto(failure_).message());
    report.set_exit_reason(exit_reason_);
  }
  return request;
}

absl::Duration WorkerMachine::patience(bool in_touch) const {
  if (!holds_shards() && trainer_ != Trainer::kAttached) return absl::InfiniteDuration();
  // A worker that is ready waits for its peers to move their shards, which may take long.
  const bool hurried =
      state_ == State::kReporting && (!urgency().empty() || policy_.unsupervised());
  if (!hurried) return settings_.timeout;
  return std::min(settings_.lease * (in_touch ? kLeasesForSlowPeers : 1), settings_.timeout);
}

WorkerMachine::Actions WorkerMachine::On(const GenerationEnded& event) {
  if (state_ != State::kRunning) return {};
  lifecycle_.EndGeneration(event.seen);
  if (event.fault.has_policy()) policy_ = event.fault.policy();
  failure_.Update(event.failure);
  fault_ = event.fault;
  state_ = State::kReporting;
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const Answered& event) {
  if (state_ != State::kReporting && state_ != State::kReady) return {};
  const v1::Keeping& keeping = event.response.keeping();
  const bool has_reported =
      state_ == State::kReporting && !fault_ && keeping.generation() == generation_;
  fault_.reset();
  policy_ = keeping.policy();
  // To follow such a coordinator would be to give up the only shards that are up to date.
  const bool stale = keeping.generation() < generation_ ||
                     keeping.layout().generation() < lifecycle_.stored_generation();
  if (stale) Stop("the coordinator has come back with an older record of the job.");
  if (keeping.phase() == v1::Keeping::PHASE_STOPPING) Stop(keeping.stop_reason());
  if (event.response.may_exit() && !stale) End(Aborted(exit_reason_));
  End(cannot_join_);
  if (!stop_reason_.empty() || !ending_.ok()) return {};
  if (has_reported && keeping.phase() != v1::Keeping::PHASE_SETTLING) failure_ = absl::OkStatus();

  const bool held = lifecycle_.current() != nullptr;
  Actions actions = Follow(keeping);
  actions.close_connections = generation_ != keeping.generation();
  generation_ = keeping.generation();
  actions.dismiss_trainer = held && !lifecycle_.current();
  actions.expect_trainer =
      trainer_ == Trainer::kFinished && event.response.restart_epoch() > answer_.restart_epoch();
  if (actions.dismiss_trainer || actions.expect_trainer) trainer_ = Trainer::kAbsent;
  answer_ = event.response;
  return actions;
}

WorkerMachine::Actions WorkerMachine::Follow(const v1::Keeping& keeping) {
  using Next = ShardLifecycle::Action;
  const absl::StatusOr<Next> next = lifecycle_.Follow(keeping);
  if (!next.ok()) {
    Stop(std::string(next.status().message()));
    return {};
  }
  state_ = *next == Next::kRun      ? State::kRunning
           : *next == Next::kReport ? State::kReporting
           : *next == Next::kFill   ? State::kFetching
                                    : State::kReady;
  return {.open_shards = state_ == State::kFetching || state_ == State::kReady};
}

WorkerMachine::Actions WorkerMachine::On(const Unanswered& event) {
  if (state_ != State::kReporting && state_ != State::kReady) return {};
  Stop(urgency().empty() ? event.reason : urgency());
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const Fetched& event) {
  if (state_ != State::kFetching) return {};
  if (event.shards.ok()) {
    lifecycle_.Filled(*event.shards, answer_.keeping());
    state_ = State::kReady;
    return {};
  }
  const absl::Status& status = event.shards.status();
  fault_.emplace().set_cause(ToProto(status).message());
  if (absl::IsResourceExhausted(status) && !holds_shards()) {
    cannot_join_ = WithContext("this member cannot join", status);
  }
  state_ = State::kReporting;
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const Stopped& event) {
  if (state_ != State::kStopping) return {};
  End({failure_.ok() ? absl::StatusCode::kAborted : failure_.code(), event.message});
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const TrainerAttached& /*event*/) {
  trainer_ = Trainer::kAttached;
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const TrainerFinished& /*event*/) {
  trainer_ = Trainer::kFinished;
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const TrainerCrashed& event) {
  trainer_ = Trainer::kCrashed;
  crash_ = event.reason;
  if (holds_shards() && (event.final || policy_.unsupervised()))
    failure_.Update(Aborted(event.reason));
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const ExitWanted& event) {
  if (exit_reason_.empty()) exit_reason_ = event.reason.empty() ? "a worker ends." : event.reason;
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const StopOrdered& event) {
  Stop(event.reason);
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const Disowned& event) {
  if (state_ == State::kStopping) return {};  // Peers may be counting on this worker.
  const bool unwanted =
      event.shards == Disowned::Shards::kUnwanted && trainer_ == Trainer::kFinished;
  if (event.shards == Disowned::Shards::kSafe || unwanted || !holds_shards()) {
    End(event.reason);
  } else {
    Stop(ToProto(event.reason).message());
  }
  return {};
}

WorkerMachine::Actions WorkerMachine::On(const Killed& event) {
  End(event.reason);
  return {};
}

WorkerMachine::Disowned::Shards WorkerMachine::JudgeRecord(const v1::Job& job, ModelId model,
                                                           uint64_t layout_generation) {
  const v1::Keeping& keeping = job.keeping();
  // A coordinator that goes on with the model knows of a copy of every shard.
  const bool goes_on = keeping.model_id() == ToWire(model) &&
                       keeping.layout().generation() >= layout_generation &&
                       keeping.phase() != v1::Keeping::PHASE_STOPPING;
  const bool saved =
      job.job_failure().model_id() == ToWire(model) && job.job_failure().outcome().saved();
  return goes_on || saved ? Disowned::Shards::kSafe : Disowned::Shards::kAtRisk;
}

}  // namespace shardkeep
