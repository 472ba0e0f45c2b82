// The methods of ModelRuntime that do what the WorkerMachine of a kept model asks for.
#include "common/base/logging.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "worker/service/model_runtime.h"
#include "worker/service/shard_fetch.h"
#include "worker/step/step_driver.h"

namespace shardkeep {
namespace {

// Whether a generation has ended because of a member or the network, so that another may succeed.
bool IsFault(const absl::Status& ending) {
  return absl::IsAborted(ending) || absl::IsCancelled(ending) || absl::IsUnavailable(ending);
}

// Whether the coordinator may yet answer. It reports a failure of its own disk as INTERNAL.
bool IsTransient(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsInternal(status);
}

}  // namespace

void ModelRuntime::Keep(std::optional<Event> first) {
  using State = WorkerMachine::State;
  WorkerMachine machine({options_.rank, *id(), offer_id_, membership_.lease(), options_.timeout},
                        model_.lifecycle);
  for (std::optional<Event> result = std::move(first);;) {
    if (result) Carry(machine.Handle(*result), machine);
    for (const Event& event : events_.PopAll(absl::ZeroDuration()).value_or(std::deque<Event>())) {
      Carry(machine.Handle(event), machine);
    }
    switch (machine.state()) {
      case State::kRunning:
        result = RunGeneration(machine);
        break;
      case State::kReporting:
      case State::kReady:
        result = Ask(machine);
        break;
      case State::kFetching:
        result = Fetch(machine);
        break;
      case State::kStopping:
        result = SaveAndStop(machine);
        break;
      case State::kEnded:
        return Fail(machine.ending());
    }
  }
}

void ModelRuntime::Carry(const WorkerMachine::Actions& actions, const WorkerMachine& machine) {
  if (actions.close_connections) NextScope(0);
  if (const auto shards = actions.open_shards ? model_.shards() : nullptr) {
    shards->Open(machine.answer().keeping().generation());
  }
  if (actions.dismiss_trainer) {
    LogInfo("this member has handed its state over, and has left the job");
    attachment_.Dismiss();
  }
  if (actions.expect_trainer) {
    const absl::MutexLock lock(&mutex_);
    departure_.reset();
  }
}

ModelRuntime::Event ModelRuntime::RunGeneration(const WorkerMachine& machine) {
  const std::shared_ptr<GenerationScope> scope = this->scope();
  if (machine.must_halt()) return EndGeneration(Aborted("a member is ending."));
  const v1::Keeping& keeping = machine.answer().keeping();
  LogInfo("generation ", keeping.generation(), " runs on ",
          NameRanks(scope->data_plane()->members().everyone().ranks), ", after: ", keeping.cause());
  if (!std::exchange(model_.policy_is_new, false)) ++telemetry_.recoveries;
  model_.saved_steps = keeping.saved_steps();
  device_.ReleaseStaging();  // This frees the pinned memory of the old shards.
  const TrainerEndpoint trainer(options_, *scope, attachment_.Connect(scope));
  const ShardVersion first = VersionedReader::FirstVersionOf(scope->number);
  return EndGeneration(
      StepDriver(options_, membership_, telemetry_, model_, *scope, trainer, first).Run());
}

ModelRuntime::Event ModelRuntime::EndGeneration(const Ending& ending) {
  const std::shared_ptr<GenerationScope> scope = this->scope();
  DataPlane& plane = *scope->data_plane();
  WorkerMachine::GenerationEnded ended{.fault = ending.value_or(PlannedEnd())};
  if (ending.ok()) {
    model_.saver.Await();  // All members are still there, so a checkpoint in progress can finish.
  } else if (const absl::MutexLock lock(&mutex_);
             !departure_ && !scope->exit_barrier.Check().ok()) {
    ended.failure = scope->exit_barrier.Check();  // A peer that has finished will not come back.
  } else if (!IsFault(ending.status())) {
    ended.failure = ending.status();
  }
  if (!ended.failure.ok()) {
    plane.AwaitConfirmations();
  } else if (!ending.ok() && ending.status() == scope->requests.closed() && scope->halted().ok()) {
    // The trainer has finished, and the other members may yet need this one's state.
    plane.Drain();
    phase_ = Phase::kLingering;
    scope->AwaitHalt();
    phase_ = Phase::kAtWork;
  }
  if (!model_.policy_is_new) telemetry_.lost_time.BeginRecovery();
  scope->Halt(ending.ok() ? Aborted(ending->cause()) : ending.status());
  if (Check().ok()) attachment_.Interrupt(scope->halted());
  model_.saver.Abandon();
  plane.fetcher().Abandon();
  plane.fetcher().Pause();
  plane.Drain();
  ended.seen = plane.votes().Abort();
  if (const absl::Status broken = device_.Poll(); !broken.ok() && Check().ok()) {
    LogError("the device has failed, so this worker ends and leaves its shards to their twin: ",
             broken.message());
    std::_Exit(1);
  }
  ended.fault.set_cause(ToProto(scope->halted()).message());
  model_.policy_is_new = ended.fault.has_policy();
  return ended;
}

// Returns nothing if another event has come first.
std::optional<ModelRuntime::Event> ModelRuntime::Ask(const WorkerMachine& machine) {
  v1::RecoverRequest request = machine.request();
  if (request.has_commit_report()) {
    request.mutable_commit_report()->set_saved_steps(model_.saver.saved_steps());
  }
  const auto check = [&] { return events_.empty() ? absl::OkStatus() : absl::CancelledError(); };
  const Deadline since(absl::InfiniteDuration());
  const auto left = [&] { return machine.patience(membership_.in_touch()) - since.elapsed(); };
  while (check().ok()) {
    const absl::Duration wait = std::clamp(left(), membership_.lease() / 10, membership_.lease());
    auto response = membership_.Call(request, wait, check);
    if (response.ok()) return WorkerMachine::Answered{*std::move(response)};
    if (!check().ok()) break;
    const absl::Status& status = response.status();
    // If a heartbeat explains a refusal meanwhile, its event comes first.
    absl::SleepFor(absl::Milliseconds(100));
    if (!IsTransient(status) && check().ok()) Disown(status);
    if (left() <= absl::ZeroDuration() && check().ok()) {
      return WorkerMachine::Unanswered{ToProto(status).message()};
    }
  }
  return std::nullopt;
}

ModelRuntime::Event ModelRuntime::Fetch(const WorkerMachine& machine) {
  const std::shared_ptr<GenerationScope> scope = NextScope(machine.answer().keeping().generation());
  // An event that has come just now could not halt this scope.
  if (auto event = events_.Pop(absl::ZeroDuration()); event.ok()) return *std::move(event);
  return WorkerMachine::Fetched{ShardFetch(options_, membership_, telemetry_, model_)
                                    .Run(machine.answer(), offer_id_, *scope)};
}

ModelRuntime::Event ModelRuntime::SaveAndStop(const WorkerMachine& machine) {
  NextScope(0);
  LogInfo("saving the job's state: ", machine.stop_reason());
  v1::ReportRequest report;
  report.mutable_stop()->set_model_id(ToWire(*id()));
  report.mutable_stop()->set_reason(machine.stop_reason());
  // The coordinator may be cut off, and the save must not wait for it.
  std::jthread announcement([this, report] { membership_.Report(report); });
  const std::optional<v1::StopOutcome> outcome =
      rescue_.Run({*id(), machine.stop_reason(), machine.policy(), membership_.lease(),
                   [this] { return Check(); }});
  announcement.join();
  if (!outcome)
    return WorkerMachine::Stopped{machine.stop_reason() + " The job goes on without this member."};
  const std::string message = outcome->summary() + outcome->advice();
  // A launcher says this itself, and a trainer may be gone before it could.
  const bool announces = machine.policy().unsupervised() && options_.local_rank == 0;
  announces ? LogError(message) : LogInfo(message);
  *report.mutable_stop()->mutable_outcome() = *outcome;
  membership_.Report(std::move(report));
  return WorkerMachine::Stopped{message};
}

std::shared_ptr<GenerationScope> ModelRuntime::NextScope(uint64_t generation) {
  std::shared_ptr<GenerationScope> last;  // It is destroyed after the lock is released.
  const absl::MutexLock lock(&mutex_);
  last = std::exchange(
      scope_, generation == 0 ? nullptr : std::make_shared<GenerationScope>(options_.credentials));
  if (!scope_) return nullptr;
  scope_->number = generation;
  scope_->exit_barrier.Settle().IgnoreError();
  if (departure_) {
    const absl::Status reason = Aborted(departure_->departure().reason());
    scope_->exit_barrier.Leave(reason);
    scope_->requests.Close(reason);
  }
  return scope_;
}

}  // namespace shardkeep
