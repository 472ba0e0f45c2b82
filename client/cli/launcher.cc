#include "client/cli/launcher.h"

#include <sched.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <iostream>

#include "client/cli/child.h"
#include "client/cli/keeper.h"
#include "client/cli/mode.h"
#include "common/clock.h"
#include "common/coordinator_client.h"
#include "common/ids.h"
#include "common/local_socket.h"
#include "common/wire.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(250);
constexpr absl::Duration kStartTimeout = absl::Seconds(60);
constexpr absl::Duration kConnectTimeout = absl::Seconds(10);
constexpr absl::Duration kStopTimeout = absl::Seconds(3);
constexpr int kSignalledBase = 128;

void Say(absl::string_view line) { std::cerr << absl::StrCat("shardkeep: ", line, "\n"); }

Patience Briefly() { return {.timeout = absl::Seconds(1), .await_coordinator = false}; }

bool AnyRunning(const std::vector<Child>& children) {
  return std::any_of(children.begin(), children.end(), std::mem_fn(&Child::running));
}

int CoresPerTrainer(int trainers) {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  return std::max(1, CPU_COUNT(&cores) / trainers);
}

// One node's part of a job.
class Launcher {
 public:
  Launcher(RunOptions options, Keeper& keeper) : options_(std::move(options)), keeper_(keeper) {}

  int Run(const std::vector<std::string>& trainer_words) {
    int exit_code = 1;
    if (const absl::Status status = Start(trainer_words); status.ok()) {
      exit_code = Supervise();
    } else if (!keeper_.stop()) {
      Say(status.message());
    }
    if (keeper_.stop()) exit_code = kSignalledBase + keeper_.stop()->signal;
    stopping_ = true;
    Terminate(trainers_);
    Terminate(workers_);
    Terminate(coordinator_);
    return exit_code;
  }

 private:
  absl::Status Start(const std::vector<std::string>& trainer_words) {
    SK_ASSIGN_OR_RETURN(const auto device, OpenDevice(options_.device, 0));
    const Mode mode = ChooseMode(options_.mode, device->info());
    if (!mode.reason.empty()) Say(mode.reason);
    embedded_ = mode.embedded;
    if (options_.job.empty()) options_.job = absl::StrCat("run-", absl::Hex(RandomId() >> 32));
    if (options_.coordinator.empty()) SK_RETURN_IF_ERROR(StartCoordinator());
    SK_ASSIGN_OR_RETURN(const Address coordinator, Address::Parse(options_.coordinator));
    client_ = std::make_unique<CoordinatorClient>(coordinator);
    SK_ASSIGN_OR_RETURN(const Address master, JoinJob(coordinator));
    for (int local = 0; local < options_.members && !embedded_; ++local) {
      SK_RETURN_IF_ERROR(StartWorker(local));
    }
    std::vector<std::string> sockets(options_.members);
    for (size_t local = 0; local < workers_.size(); ++local) {
      SK_ASSIGN_OR_RETURN(sockets[local], AwaitReady(workers_[local]));
    }
    Say(absl::StrCat("job ", options_.job, " has started. See it with: shardkeep status ",
                     "--coordinator ", options_.coordinator));
    for (int local = 0; local < options_.members; ++local) {
      SK_ASSIGN_OR_RETURN(
          Child trainer,
          Child::Start(absl::StrCat("rank ", first_rank_ + local, "'s trainer"),
                       {trainer_words, TrainerVariables(local, master, sockets[local]),
                        keeper_.process_group()}));
      trainers_.push_back(std::move(trainer));
    }
    return absl::OkStatus();
  }

  absl::Status StartDaemon(std::string name, std::vector<std::string> words,
                           std::vector<Child>& children) {
    SK_ASSIGN_OR_RETURN(words.front(), FindCompanion(words.front()));
    if (std::getenv("SHARDKEEP_LOG_LEVEL") == nullptr) words.emplace_back("--log-level=warning");
    SK_ASSIGN_OR_RETURN(Child child, Child::Start(std::move(name), {std::move(words),
                                                                    {},
                                                                    keeper_.process_group(),
                                                                    /*daemon=*/true}));
    children.push_back(std::move(child));
    return absl::OkStatus();
  }

  absl::Status StartCoordinator() {
    SK_RETURN_IF_ERROR(StartDaemon("the coordinator",
                                   {"shardkeep-coordinator", "--listen=127.0.0.1:0",
                                    "--state=" + (keeper_.directory() / "coordinator.db").string(),
                                    absl::StrCat("--lease=", options_.lease)},
                                   coordinator_));
    SK_ASSIGN_OR_RETURN(options_.coordinator, AwaitReady(coordinator_.front()));
    return absl::OkStatus();
  }

  // Returns the address for the framework's own rendezvous.
  absl::StatusOr<Address> JoinJob(const Address& coordinator) {
    const auto check = [this] { return CheckNotStopped(); };
    SK_RETURN_IF_ERROR(client_->Call(v1::GetStatusRequest(), {kConnectTimeout, check}).status());
    SK_ASSIGN_OR_RETURN(const std::string host, LocalHostTowards(coordinator));
    SK_ASSIGN_OR_RETURN(const Address master, ProbePort({host, 0}));
    v1::JoinNodeRequest request;
    request.set_job(options_.job);
    request.set_nodes(options_.nodes);
    request.set_members_per_node(options_.members);
    if (options_.node_rank >= 0) request.set_node_rank(options_.node_rank);
    request.set_master_address(master.ToString());
    // An embedded worker starts only when its trainer gets that far.
    if (embedded_) request.set_start_allowance_ms(static_cast<int64_t>(options_.timeout * 1000));
    SK_ASSIGN_OR_RETURN(const auto response,
                        client_->Call(request, {absl::Seconds(options_.timeout), check}));
    first_rank_ = response.first_rank();
    return Address::Parse(response.master_address());
  }

  absl::Status StartWorker(int local) {
    const int rank = first_rank_ + local;
    return StartDaemon(
        absl::StrCat("rank ", rank, "'s worker"),
        {"shardkeep-worker", "--coordinator=" + options_.coordinator, "--job=" + options_.job,
         absl::StrCat("--rank=", rank), absl::StrCat("--local-rank=", local),
         absl::StrCat("--world-size=", world_size()),
         "--socket=" + (keeper_.directory() / absl::StrCat("worker-", rank, ".sock")).string(),
         "--device=" + options_.device, "--transport=" + options_.transport,
         absl::StrCat("--timeout=", options_.timeout)},
        workers_);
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

  std::map<std::string, std::string> TrainerVariables(int local, const Address& master,
                                                      const std::string& socket) const {
    const std::string rank = absl::StrCat(first_rank_ + local);
    const std::string size = absl::StrCat(world_size());
    std::map<std::string, std::string> variables = {
        {"RANK", rank},
        {"WORLD_SIZE", size},
        {"LOCAL_RANK", absl::StrCat(local)},
        {"LOCAL_WORLD_SIZE", absl::StrCat(options_.members)},
        {"MASTER_ADDR", master.host},
        {"MASTER_PORT", absl::StrCat(master.port)},
        {"PADDLE_TRAINER_ID", rank},
        {"PADDLE_TRAINERS_NUM", size},
        {"SHARDKEEP_COORDINATOR", options_.coordinator},
        {"SHARDKEEP_WORKER", socket},
        {"SHARDKEEP_JOB", options_.job}};
    if (embedded_) {
      variables["SHARDKEEP_DEVICE"] = options_.device;
      variables["SHARDKEEP_TRANSPORT"] = options_.transport;
      variables["SHARDKEEP_TIMEOUT"] = absl::StrCat(options_.timeout);
    }
    // Left alone, every trainer would start a thread for every core.
    if (std::getenv("OMP_NUM_THREADS") == nullptr) {
      variables["OMP_NUM_THREADS"] = absl::StrCat(CoresPerTrainer(options_.members));
    }
    return variables;
  }

  int Supervise() {
    std::optional<Deadline> grace;
    std::optional<Deadline> other_nodes;
    while (!keeper_.stop()) {
      Reap();
      RefreshJob();
      const std::optional<Failure> failure = FirstFailure();
      const bool done = !AnyRunning(trainers_);
      if (!failure) grace.reset();
      if (failure && !grace) grace.emplace(absl::Seconds(options_.grace));
      if (failure && (done || grace->passed())) {
        Say(failure->reason);
        return failure->exit_code;
      }
      if (done) {
        // This node's workers may still have weights to give to the others.
        if (!other_nodes) other_nodes.emplace(absl::Seconds(options_.timeout));
        if (options_.nodes == 1 || OthersHaveEnded() || other_nodes->passed()) return 0;
      }
      keeper_.Wait(kTick);
    }
    const Keeper::Stop stop = *keeper_.stop();
    if (!stop.delivered) {
      for (const Child& trainer : trainers_) trainer.Signal(stop.signal);
    }
    AwaitEnd(trainers_, absl::Seconds(options_.grace));
    return 1;
  }

  struct Failure {
    std::string reason;
    int exit_code;
    uint64_t order;
  };

  // A failure makes the other members fail too, and they may well exit first. The coordinator
  // knows who left the job first.
  std::optional<Failure> FirstFailure() const {
    std::optional<Failure> first;
    for (int rank = 0; rank < world_size(); ++rank) {
      const v1::Member member = rank < job_.members_size() ? job_.members(rank) : v1::Member();
      const uint64_t order = HasEnded(member) ? member.ended_revision() : UINT64_MAX;
      const int local = rank - first_rank_;
      const bool is_local = local >= 0 && local < options_.members;
      std::optional<Failure> failure;
      if (is_local && !embedded_ && !workers_[local].running()) {
        failure = {workers_[local].Fate(), 1, order};
      } else if (is_local && !trainers_[local].running() &&
                 (embedded_ || member.state() != v1::MEMBER_STATE_LOST)) {
        const Child& trainer = trainers_[local];
        if (trainer.exit_code() != 0) failure = {trainer.Fate(), trainer.exit_code(), order};
      } else if (member.state() == v1::MEMBER_STATE_FAILED ||
                 member.state() == v1::MEMBER_STATE_LOST) {
        failure = {member.reason(), 1, order};
      }
      if (failure && (!first || failure->order < first->order)) first = failure;
    }
    return first;
  }

  bool OthersHaveEnded() const {
    return !coordinator_reachable_ ||
           std::all_of(job_.members().begin(), job_.members().end(), HasEnded);
  }

  void RefreshJob() {
    v1::GetStatusRequest request;
    request.set_job(options_.job);
    const auto response = client_->Call(request, Briefly());
    coordinator_reachable_ = response.ok();
    if (response.ok()) job_ = response->jobs(0);
  }

  void Reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      for (std::vector<Child>* children : {&trainers_, &workers_, &coordinator_}) {
        for (int local = 0; local < std::ssize(*children); ++local) {
          Child& child = (*children)[local];
          if (child.pid() != pid || !child.running()) continue;
          child.OnEnded(status);
          if (!stopping_) ReportExit(*children, local);
        }
      }
    }
  }

  void ReportExit(const std::vector<Child>& children, int local) {
    const Child& child = children[local];
    if (&children == &coordinator_) {
      Say(child.Fate() + ". Training goes on, but no further model can be wrapped.");
      return;
    }
    v1::ReportExitRequest request;
    request.set_job(options_.job);
    request.set_rank(first_rank_ + local);
    request.set_state(child.exit_code() == 0 ? v1::MEMBER_STATE_FINISHED : v1::MEMBER_STATE_FAILED);
    // An embedded worker that ended in good order has told the coordinator so itself.
    if (&children == &workers_ || (embedded_ && HadWorker(local))) {
      request.set_state(v1::MEMBER_STATE_LOST);
    }
    request.set_reason(child.Fate());
    client_->Call(request, Briefly()).IgnoreError();  // The lease would tell in the end.
  }

  bool HadWorker(int local) {
    RefreshJob();
    const int rank = first_rank_ + local;
    return rank < job_.members_size() && job_.members(rank).has_worker();
  }

  void AwaitEnd(const std::vector<Child>& children, absl::Duration timeout) {
    const Deadline deadline(timeout);
    for (Reap(); AnyRunning(children) && !deadline.passed(); Reap()) {
      if (keeper_.stop() && keeper_.stop()->signal == SIGKILL) return;
      keeper_.Wait(std::min(kTick, deadline.left()));
    }
  }

  // The keeper kills whatever is left after this.
  void Terminate(const std::vector<Child>& children) {
    for (const Child& child : children) child.Signal(SIGTERM);
    AwaitEnd(children, kStopTimeout);
  }

  absl::Status CheckNotStopped() {
    keeper_.Wait(absl::ZeroDuration());
    return keeper_.stop() ? absl::CancelledError() : absl::OkStatus();
  }

  int world_size() const { return options_.members * options_.nodes; }

  RunOptions options_;
  Keeper& keeper_;
  std::unique_ptr<CoordinatorClient> client_;
  bool embedded_ = false;
  int first_rank_ = 0;
  std::vector<Child> coordinator_;  // One, unless the user has given us another.
  std::vector<Child> workers_;
  std::vector<Child> trainers_;
  v1::Job job_;  // As last heard.
  bool coordinator_reachable_ = true;
  bool stopping_ = false;
};

}  // namespace

int Launch(const RunOptions& options) {
  const absl::Status checked = options.Check();
  const auto words = checked.ok() ? options.TrainerWords() : checked;
  if (!words.ok()) {
    Say(words.status().message());
    return 2;
  }
  return RunKept([&](Keeper& keeper) { return Launcher(options, keeper).Run(*words); });
}

}  // namespace shardkeep
