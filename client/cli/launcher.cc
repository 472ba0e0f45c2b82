#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <deque>

#include "client/cli/commands.h"
#include "client/cli/local_member.h"
#include "client/cli/mps.h"
#include "client/cli/say.h"
#include "client/cli/stopping.h"
#include "common/base/ids.h"
#include "common/net/local_secret.h"
#include "common/net/local_socket.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

using Phase = LocalMember::Phase;

constexpr absl::Duration kTick = absl::Milliseconds(250);
constexpr absl::Duration kStartTimeout = absl::Seconds(60);
constexpr absl::Duration kStopTimeout = absl::Seconds(3);

// Starts one node's processes, and supervises them until the job ends or the node leaves it.
class Launcher {
 public:
  explicit Launcher(Launching launching)
      : launching_(std::move(launching)),
        options_(launching_.options),
        supervisor_(launching_.supervisor) {}

  int Run() {
    const absl::Status started = Start();
    absl::StatusOr<int> exit_code = started.ok() ? Supervise() : started;
    if (!exit_code.ok() && !supervisor_.stop()) Say(exit_code.status().message());
    if (absl::IsOutOfRange(started)) return 0;  // The run has finished without this node.
    if (supervisor_.stop() && !started.ok())
      exit_code = kSignalledBase + supervisor_.stop()->number;
    if (!exit_code.ok())
      SaveState(v1::StopRequest::TARGET_WORKER, std::string(exit_code.status().message()));
    // SIGTERM ends a trainer on the spot, whereas a worker first finishes its work on the GPU.
    EndGpuWork(RunningProcesses(Each(&LocalMember::trainer)));
    Terminate(Each(&LocalMember::trainer), SIGTERM);
    Terminate(Each(&LocalMember::worker), SIGQUIT);
    if (coordinator_) Terminate({&*coordinator_}, SIGQUIT);
    return exit_code.value_or(1);
  }

 private:
  struct Failure {
    std::string reason;
    int exit_code;
    uint64_t order;
  };

  absl::Status Start() {
    SK_ASSIGN_OR_RETURN(const auto device, OpenDevice(options_.device, 0));
    const Mode mode = ChooseMode(options_.mode, device->info());
    if (!mode.reason.empty()) Say(mode.reason);
    launching_.embedded = mode.embedded;
    if (options_.job.empty()) options_.job = absl::StrCat("run-", absl::Hex(RandomId() >> 32));
    if (options_.log_format == "json") SayInJson(options_.job);
    SK_ASSIGN_OR_RETURN(launching_.credentials, options_.credentials.Load());
    SK_RETURN_IF_ERROR(launching_.credentials.CheckFitsJob(options_.job));
    if (options_.coordinator.empty()) SK_RETURN_IF_ERROR(StartOwnCoordinator());
    SK_ASSIGN_OR_RETURN(const Address coordinator, Address::Parse(options_.coordinator));
    LocalSecret::Complete(launching_.credentials, coordinator);
    launching_.client = std::make_unique<CoordinatorClient>(
        coordinator, launching_.credentials.ForJob(options_.job));
    launching_.workers = std::make_unique<PeerClient>(launching_.credentials.ForJob(options_.job));
    SK_RETURN_IF_ERROR(JoinJob(coordinator));
    for (LocalMember& member : members_) SK_RETURN_IF_ERROR(member.StartWorker());
    for (const Child* worker : Each(&LocalMember::worker)) {
      SK_RETURN_IF_ERROR(AwaitReady(*worker).status());
    }
    RefreshJob();
    Say(absl::StrCat(Recovers(job_) ? "joining job " + options_.job
                                    : absl::StrCat("job ", options_.job, " has started"),
                     ". See it with: shardkeep status --coordinator ", options_.coordinator));
    if (options_.faults.replicas > 0 && job_.members_size() == 1) {
      Say("a job of one member has no twin, whatever --replicas says. Only a checkpoint outlives "
          "its worker.");
    }
    return absl::OkStatus();
  }

  absl::Status StartOwnCoordinator() {
    secret_ = LocalSecret::MakeUnlessSet(launching_.credentials);
    SK_RETURN_IF_ERROR(StartCoordinator("127.0.0.1:0"));
    SK_ASSIGN_OR_RETURN(const Address address, Address::Parse(options_.coordinator));
    if (const absl::Status status = secret_.Publish(address); !status.ok()) Say(status.message());
    return absl::OkStatus();
  }

  absl::Status StartCoordinator(const std::string& address) {
    SK_ASSIGN_OR_RETURN(coordinator_, launching_.StartCoordinator(address));
    SK_ASSIGN_OR_RETURN(options_.coordinator, AwaitReady(*coordinator_));
    return absl::OkStatus();
  }

  absl::Status JoinJob(const Address& coordinator) {
    const auto check = [this] { return CheckNotStopped(); };
    const CoordinatorClient& client = *launching_.client;
    SK_RETURN_IF_ERROR(
        client.Call(v1::GetStatusRequest(), {absl::Seconds(options_.connect_timeout), check})
            .status());
    SK_ASSIGN_OR_RETURN(const std::string host, LocalHostTowards(coordinator));
    // Workers would refuse too, but only after their ranks had been claimed.
    if (std::getenv("SHARDKEEP_HOST") == nullptr) {
      SK_RETURN_IF_ERROR(launching_.credentials.CheckMayListen({host, 0}));
    }
    SK_ASSIGN_OR_RETURN(master_port_, ReservePort({host, 0}));
    v1::JoinNodeRequest request;
    request.set_job(options_.job);
    request.set_nodes(options_.nodes);
    request.set_members_per_node(options_.members);
    if (options_.node_rank >= 0) request.set_node_rank(options_.node_rank);
    request.set_master_address(master_port_.address.ToString());
    request.set_start_allowance_ms(launching_.start_allowance_ms());
    request.set_launcher(launching_.id);
    request.set_run_id(options_.run_id);
    *request.mutable_command() = options_.DigestCommand();
    request.set_join(options_.join);
    SK_ASSIGN_OR_RETURN(const auto response,
                        client.Call(request, {absl::Seconds(options_.timeout), check}));
    for (int local = 0; local < response.ranks_size(); ++local) {
      members_.emplace_back(launching_, response.ranks(local), local, response.restart_epoch());
    }
    return absl::OkStatus();
  }

  // Returns the address that the daemon serves at.
  absl::StatusOr<std::string> AwaitReady(const Child& daemon) {
    const Deadline deadline(kStartTimeout);
    const Interrupt never;
    while (!AwaitReadable(daemon.ready_descriptor(), kTick, never).ok()) {
      SK_RETURN_IF_ERROR(CheckNotStopped());
      if (deadline.passed()) return TimedOut(daemon.name(), " did not start within a minute.");
    }
    std::string line(PIPE_BUF, '\0');
    const ssize_t size = read(daemon.ready_descriptor(), line.data(), line.size());
    if (size <= 0) return Unavailable(daemon.name(), " did not start. Its message is above.");
    return line.substr(0, size - 1);
  }

  absl::StatusOr<int> Supervise() {
    std::optional<Deadline> grace;
    std::optional<Deadline> idle;  // Runs while no trainer of this node does.
    while (!supervisor_.stop() || HandOver()) {
      for (const int warning : supervisor_.TakeWarnings()) SignalTrainers(warning);
      SK_RETURN_IF_ERROR(Reconcile());
      if (const auto signalled = std::ranges::find_if(members_, &LocalMember::stop_signal);
          signalled != members_.end()) {
        supervisor_.Wait(kTick);  // The signal may be on its way to all processes.
        if (supervisor_.stop()) break;
        return StopJob({signalled->stop_signal(), false}, v1::StopRequest::TARGET_JOB,
                       signalled->trainer->name());
      }
      if (forgotten_ && Recovers(job_) && std::ranges::any_of(members_, &LocalMember::crashed)) {
        return Aborted(
            "a process has ended, and cannot be restarted: the coordinator has lost some "
            "of its record of the job. Keep its --state.");
      }
      const std::optional<Failure> failure = FirstFailure();
      const bool running = AnyRunning(Each(&LocalMember::trainer));
      if (!failure) grace.reset();
      if (failure && !grace) grace.emplace(absl::Seconds(options_.grace));
      if (failure && (!running || grace->passed())) {
        Say(failure->reason);
        SaveState(v1::StopRequest::TARGET_WORKER, failure->reason + ".");
        return failure->exit_code;
      }
      // Stay while other nodes may need this node's coordinator, or weights from its workers.
      const bool gone = Count(Phase::kGone) == std::ssize(members_);
      const bool done =
          !running && Count(Phase::kGone) + Count(Phase::kEnded) == std::ssize(members_);
      if (running || Saving() || (gone && job_.has_keeping())) idle.reset();
      if (!running && !idle) idle.emplace(absl::Seconds(options_.timeout));
      const bool late = idle && idle->passed();
      if (gone && !coordinator_) return ExitCodeOnLeaving();
      if (done && !Saving() && (OthersHaveEnded() || late)) return Finish();
      if (late) return TimedOut("the other members have not come back.");
      if (!running && !coordinator_reachable_ && StoppedWithoutCoordinator()) return 1;
      supervisor_.Wait(kTick);
    }
    // A node of a job that has its own coordinator may be the only one that goes away.
    const bool alone = !coordinator_ && MayConcernOneHost(supervisor_.stop()->number);
    return StopJob(
        *supervisor_.stop(), alone ? v1::StopRequest::TARGET_WORKER : v1::StopRequest::TARGET_JOB,
        coordinator_ ? "`shardkeep run`"
                     : absl::StrCat("rank ", members_.front().rank(), "'s `shardkeep run`"));
  }

  // Lets the trainers handle the signal that `recipient` has got, and then has the workers save.
  int StopJob(Supervisor::Signal signal, v1::StopRequest::Target target,
              const std::string& recipient) {
    if (!signal.delivered) SignalTrainers(signal.number);
    if (!supervisor_.forced()) RefreshJob();
    if (!supervisor_.forced() && Recovers(job_) && signal.number == SIGINT) {
      Say("saving the job's state. Another Ctrl-C stops at once, without that.");
    }
    AwaitEnd(Each(&LocalMember::trainer), absl::Seconds(options_.grace));
    const bool safe =
        SaveState(target, absl::StrCat(recipient, " has got ", NameOfSignal(signal.number), "."));
    return safe ? kSignalledBase + signal.number : 1;
  }

  // Waits until no worker of this node holds state that is not safe elsewhere, and says what has
  // become of the job. Returns false if state is lost.
  bool SaveState(v1::StopRequest::Target target, const std::string& reason) {
    if (!launching_.client || supervisor_.forced()) return true;
    RefreshJob();
    WorkerAnswers answers = StopWorkers(launching_, members_, target, reason);
    if (supervisor_.forced()) return true;
    if (!answers.outcome) RefreshJob();
    return SayWhatIsLeft(job_, target, std::move(answers));
  }

  // For a node whose trainers have all succeeded. They may have left their loop early, and the
  // coordinator may have been unable to start the save.
  int Finish() {
    const WorkerAnswers answers = AskWorkers(members_);
    if (!answers.owed_save.empty()) {
      return SaveState(v1::StopRequest::TARGET_JOB, answers.owed_save) ? 0 : 1;
    }
    const v1::JobFailure& stop = job_.job_failure();
    return !stop.has_outcome() || SayOutcome(stop.outcome()) ? 0 : 1;
  }

  // Whether the workers have given up waiting for the coordinator, and have stopped the job.
  bool StoppedWithoutCoordinator() const {
    const WorkerAnswers answers = AskWorkers(members_);
    if (answers.ended && answers.outcome) SayOutcome(*answers.outcome);
    return answers.ended && (answers.outcome || forgotten_);
  }

  bool Saving() const {
    return coordinator_reachable_ && job_.keeping().phase() == v1::Keeping::PHASE_STOPPING;
  }

  void SignalTrainers(int signal) {
    for (const Child* trainer : Each(&LocalMember::trainer)) trainer->Signal(signal);
  }

  int ExitCodeOnLeaving() const {
    if (std::ranges::none_of(members_, &LocalMember::drained)) return 1;
    // Kubernetes would take an evicted pod that exits with 0 for finished, and not replace it.
    return handing_over_ ? kTerminated : 0;
  }

  // On SIGTERM, a node that the job can spare leaves at the end of a step. Returns whether it will.
  bool HandOver() {
    std::vector<int> ranks(members_.size());
    std::ranges::transform(members_, ranks.begin(), &LocalMember::rank);
    if (supervisor_.stop()->number != SIGTERM || coordinator_ ||
        std::exchange(handing_over_, true) || !launching_.Drain(ranks)) {
      return false;
    }
    Say("leaving the job at the end of this step. Another SIGTERM does not wait for that.");
    supervisor_.ClearStop();
    return true;
  }

  absl::Status Reconcile() {
    Reap();
    if (coordinator_ && !coordinator_->running()) {
      Say(coordinator_->DescribeExit() + ". Restarting it.");
      if (const absl::Status status = StartCoordinator(options_.coordinator); !status.ok()) {
        Say(absl::StrCat(status.message(), " Training goes on, but cannot outlive a fault."));
        coordinator_.reset();
      }
    }
    RefreshJob();
    for (bool changed = true; std::exchange(changed, false);) {
      for (LocalMember& member : members_) {
        SK_ASSIGN_OR_RETURN(const bool reported, member.Reconcile(job_, !coordinator_reachable_));
        if (reported) RefreshJob();
        changed = changed || reported;
      }
    }
    return absl::OkStatus();
  }

  // A failure makes the other members fail too, and they may well exit first. The coordinator
  // knows who left the job first.
  std::optional<Failure> FirstFailure() const {
    std::optional<Failure> first;
    if (Saving()) return first;
    for (const v1::Member& member : job_.members()) {
      const std::optional<Failure> failure = FailureOf(member);
      if (failure && (!first || failure->order < first->order)) first = failure;
    }
    return first;
  }

  std::optional<Failure> FailureOf(const v1::Member& member) const {
    const uint64_t order = HasEnded(member) ? member.ended_revision() : UINT64_MAX;
    const auto local = std::ranges::find(members_, member.rank(), &LocalMember::rank);
    if (local != members_.end() && local->phase() == Phase::kEnded) {
      const std::optional<Child>& trainer = local->trainer;
      // Once a trainer has finished, the loss of its worker fails only those who need it.
      const bool succeeded = trainer && !trainer->running() && trainer->exit_code() == 0;
      if (succeeded && (member.finished() || !coordinator_reachable_)) return std::nullopt;
      if (local->worker && !local->worker->running())
        return Failure{local->worker->DescribeExit(), 1, order};
      if (trainer && !trainer->running() && !succeeded &&
          (launching_.embedded || member.state() != v1::MEMBER_STATE_LOST)) {
        return Failure{trainer->DescribeExit(), trainer->exit_code(), order};
      }
    }
    const bool broken =
        member.state() == v1::MEMBER_STATE_FAILED || member.state() == v1::MEMBER_STATE_LOST;
    if (!broken || member.finished() || Recovers(job_) ||
        member.roster_state() != v1::ROSTER_STATE_ACTIVE)
      return std::nullopt;
    return Failure{member.reason(), 1, order};
  }

  bool OthersHaveEnded() const {
    return !coordinator_reachable_ ||
           std::ranges::all_of(job_.members(), [](const v1::Member& member) {
             return HasEnded(member) || member.roster_state() == v1::ROSTER_STATE_REMOVED;
           });
  }

  void RefreshJob() {
    v1::GetStatusRequest request;
    request.set_job(options_.job);
    const auto response = launching_.client->Call(request, ShortCall());
    const v1::Job& job = response.ok() ? response->jobs(0) : job_;
    // What a coordinator says that has lost some of its record, or all, must not be acted on.
    const bool older =
        job_.revision() != 0 && (job.serial() != job_.serial() || job.revision() < job_.revision());
    forgotten_ = forgotten_ || older || absl::IsNotFound(response.status());
    coordinator_reachable_ = response.ok() && !forgotten_;
    if (!coordinator_reachable_) return;
    SayWhoIsSilent(job);
    if (job.restart_epoch() > job_.restart_epoch() && job.job_failure().falls_back())
      Say(job.job_failure().error().message());
    job_ = job;
  }

  void SayWhoIsSilent(const v1::Job& job) {
    std::set<int> silent;
    for (const v1::Member& member : job.members()) {
      if (member.silent() && member.has_worker()) silent.insert(member.rank());
    }
    const bool awaited = !silent.empty() && job.has_keeping() && FindLostShard(job, silent) &&
                         std::ranges::any_of(job.members(), IsHeard);
    if (std::exchange(awaits_silent_, awaited) || !awaited) return;
    for (const int rank : silent) {
      const v1::WorkerInfo& worker = job.members(rank).worker();
      Say(absl::StrCat(
          "rank ", rank, "'s worker (process ", worker.pid(), " on ", worker.hostname(),
          ") does not answer, and its shards have no other copy. The job waits for it ",
          "up to --timeout. Kill or replace it to give them up."));
    }
  }

  void Reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (coordinator_) coordinator_->OnEnded(pid, status);
      launching_.spares->OnEnded(pid, status);
      for (Child* child : Each(&LocalMember::worker)) child->OnEnded(pid, status);
      for (Child* child : Each(&LocalMember::trainer)) child->OnEnded(pid, status);
    }
  }

  std::vector<Child*> Each(std::optional<Child> LocalMember::*process) {
    std::vector<Child*> children;
    for (LocalMember& member : members_) {
      if (member.*process) children.push_back(&*(member.*process));
    }
    return children;
  }

  int64_t Count(Phase phase) const {
    return std::ranges::count(members_, phase, &LocalMember::phase);
  }

  static bool AnyRunning(const std::vector<Child*>& children) {
    return std::ranges::any_of(children, &Child::running);
  }

  static std::vector<pid_t> RunningProcesses(const std::vector<Child*>& children) {
    std::vector<pid_t> processes;
    for (const Child* child : children) {
      if (child->running()) processes.push_back(child->pid());
    }
    return processes;
  }

  void AwaitEnd(const std::vector<Child*>& children, absl::Duration timeout) {
    const Deadline deadline(timeout);
    for (Reap(); AnyRunning(children) && !deadline.passed(); Reap()) {
      if (supervisor_.forced()) return;
      supervisor_.Wait(std::min(kTick, deadline.left()));
    }
  }

  // The supervisor kills whatever is left after this.
  void Terminate(const std::vector<Child*>& children, int signal) {
    for (const Child* child : children) child->Signal(signal);
    AwaitEnd(children, kStopTimeout);
  }

  absl::Status CheckNotStopped() {
    supervisor_.Wait(absl::ZeroDuration());
    return supervisor_.stop() ? absl::CancelledError() : absl::OkStatus();
  }

  Launching launching_;
  RunOptions& options_;
  Supervisor& supervisor_;
  std::optional<Child> coordinator_;  // Empty if the user has named a running one.
  LocalSecret secret_;                // That coordinator's, unless the user has given one.
  ReservedPort master_port_;          // Held, since trainers may bind it hours from now.
  std::deque<LocalMember> members_;
  v1::Job job_;  // As the coordinator last reported it.
  bool coordinator_reachable_ = true;
  bool forgotten_ = false;  // The coordinator has lost its record of the job.
  bool awaits_silent_ = false;
  bool handing_over_ = false;
};

}  // namespace

int Launch(const RunOptions& options) {
  const absl::Status checked = options.Check();
  const auto words = checked.ok() ? options.TrainerWords() : checked;
  if (!words.ok()) {
    Say(words.status().message());
    return 2;
  }
  return RunSupervised([&](Supervisor& supervisor) {
    return Launcher({options, *words, supervisor, RandomId()}).Run();
  });
}

}  // namespace shardkeep
