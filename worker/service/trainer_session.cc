#include "worker/service/trainer_session.h"

#include "common/base/limits.h"
#include "common/base/logging.h"
#include "common/sharding/wire.h"
#include "worker/base/metrics.h"

namespace shardkeep {
namespace {

constexpr absl::string_view kStillNeeded =
    " while other ranks still need it. Look at its output, and give every rank the same number of "
    "steps.";

// Returns the members' ranks in the job, in the order of their trainers' ranks. A worker that is
// not yet among them counts as the last.
std::vector<int> RosterFor(const WorkerOptions& options, const Membership& membership) {
  const v1::JobView view = membership.job_view();
  std::vector<int> roster(view.roster().begin(), view.roster().end());
  for (int rank = 0; rank < options.world_size && view.roster().empty(); ++rank) {
    roster.push_back(rank);
  }
  if (std::ranges::count(roster, options.rank) == 0) roster.push_back(options.rank);
  return roster;
}

}  // namespace

v1::DescribeResponse DescribeToTrainer(const WorkerOptions& options, const Membership& membership) {
  v1::DescribeResponse response;

  response.set_job(options.job);
  const std::vector<int> roster = RosterFor(options, membership);
  response.set_rank(static_cast<int>(std::ranges::find(roster, options.rank) - roster.begin()));
  response.set_world_size(static_cast<int>(roster.size()));
  response.set_device(std::string(NameOf(options.backend.device->info().kind)));
  response.set_device_uuid(options.backend.device->info().uuid);
  response.set_coordinator(options.coordinator.ToString());
  response.set_kept_models(membership.job_view().kept_models());
  response.set_lease_ms(absl::ToInt64Milliseconds(membership.lease()));
  response.set_timeout_ms(absl::ToInt64Milliseconds(options.timeout));
  return response;
}

TrainerSession::TrainerSession(const WorkerOptions& options, Membership& membership,
                               Telemetry& telemetry, SmallCollectiveServer& collective_server,
                               ModelTable& table, Reply send)
    : options_(options),
      membership_(membership),
      telemetry_(telemetry),
      collective_server_(collective_server),
      table_(table),
      send_(std::move(send)),
      releases_(std::make_shared<Mailbox<v1::Done>>()),
      collectives_(options, membership, collective_server) {
  options_.backend.device->OnShortage(
      [ask = send_, answers = releases_, timeout = membership_.lease()] {
        // Drop late answers to earlier requests.
        answers->PopAll(absl::ZeroDuration()).IgnoreError();
        v1::WorkerMessage message;
        message.mutable_release_memory();
        ask(std::move(message));
        answers->Pop(timeout).IgnoreError();
      });
}

TrainerSession::~TrainerSession() {
  options_.backend.device->OnShortage(nullptr);
  releases_->Close(absl::CancelledError());
  if (!pid_) return;
  telemetry_.NoteRequest();
  // A worker that has just been evicted has yet to inherit the model again.
  const bool kept = table_.Kept() || membership_.job_view().kept_model() != 0;
  const v1::Goodbye::Ending ending = !goodbye_ ? v1::Goodbye::ENDING_CRASHED
                                     : kept    ? goodbye_->ending()
                                               : v1::Goodbye::ENDING_FINISHED;
  const bool finished = ending == v1::Goodbye::ENDING_FINISHED;
  const bool failed = !finished && ending != v1::Goodbye::ENDING_CUT_SHORT;
  const std::string reason = Describe(finished                     ? "has ended"
                                      : !goodbye_                  ? "is dead or frozen"
                                      : goodbye_->reason().empty() ? "has failed"
                                                                   : goodbye_->reason());
  LogInfo(reason);
  const bool explained = goodbye_ && !goodbye_->reason().empty();
  const std::string sentence = absl::StrCat(reason, finished    ? kStillNeeded
                                                    : explained ? "."
                                                                : ". Look at its output.");
  for (const auto& [handle, model] : models_) model->Leave(sentence, ending);
  v1::ReportRequest report;
  report.mutable_change()->set_state(failed ? v1::MEMBER_STATE_FAILED : v1::MEMBER_STATE_FINISHED);
  report.mutable_change()->set_reason(reason);
  membership_.Report(std::move(report));
}

absl::Status TrainerSession::Receive(v1::TrainerMessage message) {
  if (message.has_hello()) return Greet(message.hello());
  if (!pid_) return Invalid("a trainer's first message must be Hello.");
  for (const v1::Interval& wait : message.waits()) {
    telemetry_.timeline.AddTrainerWait({wait.start_ns(), wait.end_ns()});
  }
  const uint64_t handle = message.handle();
  if (message.has_record()) return Record(message.record());
  if (message.has_waiting()) {
    telemetry_.NoteWaiting(
        absl::Milliseconds(std::clamp<int64_t>(message.waiting().milliseconds(), 0, INT32_MAX)));
    return absl::OkStatus();
  }
  if (!message.has_memory_released() && !message.has_get_stats()) telemetry_.NoteRequest();
  if (message.has_open()) return Open(handle, std::move(*message.mutable_open()));
  if (message.has_goodbye()) {
    SK_RETURN_IF_ERROR(CheckRange("the length of a reason", std::ssize(message.goodbye().reason()),
                                  0, kMaxTextBytes / 2));
    goodbye_ = message.goodbye();
  } else if (message.has_collect()) {
    collectives_.Serve(std::move(*message.mutable_collect()), send_);
  } else if (message.has_memory_released()) {
    releases_->Push({});
  } else if (message.has_get_stats()) {
    v1::WorkerMessage answer;
    *answer.mutable_stats() = StatsOf(telemetry_.timeline);
    send_(std::move(answer));
  } else if (!models_.contains(handle)) {
    return Invalid("no open model has the handle ", handle, ".");
  } else if (message.has_close()) {
    const std::shared_ptr<ModelRuntime> model = models_.extract(handle).mapped();
    if (message.close().has_cause()) model->FailToStart(FromProto(message.close().cause()));
    model->Leave(absl::StrCat(Describe("has closed its model"), kStillNeeded));
  } else {
    models_[handle]->Deliver(std::move(message));
  }
  return absl::OkStatus();
}

std::shared_ptr<const GenerationScope::Requests> TrainerSession::RequestsOf(uint64_t handle) const {
  const auto found = models_.find(handle);
  const std::shared_ptr<GenerationScope> scope =
      found == models_.end() ? nullptr : found->second->scope();
  return scope ? scope->shared_requests : nullptr;
}

absl::Status TrainerSession::Greet(const v1::Hello& hello) {
  ++(hello.was_spare() ? telemetry_.spare_starts : telemetry_.cold_starts);
  if (pid_) return Invalid("a trainer must send Hello only once.");
  pid_ = hello.pid();
  if (hello.has_restart_epoch()) collectives_.set_restart_epoch(hello.restart_epoch());
  if (!table_.Kept()) collective_server_.ClearLog();  // The log is from an earlier run.
  v1::ReportRequest report;
  report.mutable_change()->set_state(v1::MEMBER_STATE_TRAINING);
  report.mutable_change()->set_trainer_pid(hello.pid());
  membership_.Report(std::move(report));
  v1::WorkerMessage message;
  message.mutable_done();
  send_(std::move(message));
  return absl::OkStatus();
}

absl::Status TrainerSession::Record(const v1::Record& record) const {
  SK_RETURN_IF_ERROR(CheckRange("samples", record.samples(), 0, kMaxElements));
  SK_RETURN_IF_ERROR(CheckRange("tokens", record.tokens(), 0, kMaxElements));
  telemetry_.samples += record.samples();
  telemetry_.tokens += record.tokens();
  if (record.has_loss()) telemetry_.loss = record.loss();
  return absl::OkStatus();
}

absl::Status TrainerSession::Open(uint64_t handle, v1::Open open) {
  if (handle == 0 || models_.contains(handle)) return Invalid("Open needs a handle that is new.");
  if (models_.size() >= kMaxModelsPerTrainer) {
    return Exhausted("a trainer holds at most ", kMaxModelsPerTrainer,
                     " models. Close some first.");
  }
  const Reply reply = [send = send_, handle](v1::WorkerMessage message) {
    message.set_handle(handle);
    send(std::move(message));
  };
  // A restarted trainer wraps its models in the same order, and only the first can be kept.
  const std::shared_ptr<ModelRuntime> kept =
      open.spec().reshard_channel() || std::exchange(has_opened_, true) ? nullptr : table_.Kept();
  if (kept && kept->orphaned()) {
    if (const absl::Status adopted = kept->Adopt(open, reply); !adopted.ok()) {
      return Refused(adopted.message());
    }
    models_[handle] = kept;
    return absl::OkStatus();
  }
  const std::vector<int> roster = RosterFor(options_, membership_);
  v1::Ties& ties = *open.mutable_ties();
  for (auto* ranks : {open.mutable_group(), ties.mutable_shard_group(), ties.mutable_dp_group(),
                      ties.mutable_mesh_peers()}) {
    for (int& rank : *ranks) {
      if (rank >= 0 && rank < std::ssize(roster)) rank = roster[rank];
    }
  }
  table_.Add(models_[handle] = std::make_shared<ModelRuntime>(options_, membership_, telemetry_,
                                                              std::move(open), reply));
  return absl::OkStatus();
}

std::string TrainerSession::Describe(absl::string_view outcome) const {
  return absl::StrCat("rank ", options_.rank, "'s trainer (process ", pid_.value_or(0), ") ",
                      outcome);
}

}  // namespace shardkeep
