#include "client/cli/launching.h"

#include <algorithm>

#include "common/base/paths.h"
#include "common/base/resources.h"
#include "common/sharding/layout.h"

namespace shardkeep {
namespace {

using Variables = std::map<std::string, std::string>;

absl::StatusOr<Child> StartDaemon(std::string name, std::vector<std::string> words,
                                  Variables variables, const Supervisor& supervisor,
                                  bool heeds_sigterm = false) {
  SK_ASSIGN_OR_RETURN(words.front(), FindCompanion(words.front()));
  if (std::getenv("SHARDKEEP_LOG_LEVEL") == nullptr) words.emplace_back("--log-level=warning");
  return Child::Start(std::move(name),
                      {std::move(words), std::move(variables), supervisor.process_group(),
                       /*daemon=*/true, heeds_sigterm});
}

// Returns a worker's variables. An embedded worker adds its local rank to the ports by itself.
Variables WorkerVariables(const RunOptions& options, int port_offset) {
  const FaultPolicy& faults = options.faults;
  Variables variables = {{"SHARDKEEP_DEVICE", options.device},
                         {"SHARDKEEP_TRANSPORT", options.transport},
                         {"SHARDKEEP_TIMEOUT", absl::StrCat(options.timeout)},
                         {"SHARDKEEP_GRACE", absl::StrCat(options.grace)},
                         {"SHARDKEEP_MAX_RESTARTS", absl::StrCat(faults.max_restarts)}};
  for (const auto& [name, port] : {std::pair("SHARDKEEP_METRICS_PORT", options.metrics_port),
                                   std::pair("SHARDKEEP_PEER_PORT", options.peer_port)}) {
    variables[name] = absl::StrCat(port == 0 ? 0 : port + port_offset);
  }
  if (faults.replicas >= 0) variables["SHARDKEEP_REPLICAS"] = absl::StrCat(faults.replicas);
  if (faults.min_members > 0) variables["SHARDKEEP_MIN_MEMBERS"] = absl::StrCat(faults.min_members);
  // In a wheel, only this program knows the environment that it was started from.
  if (const auto python = FindCompanion("python3"); python.ok()) {
    const char* const chosen = std::getenv("SHARDKEEP_PYTHON");
    if (chosen == nullptr || *chosen == '\0') variables["SHARDKEEP_PYTHON"] = *python;
  }
  return variables;
}

std::string SocketOf(int rank, const Supervisor& supervisor) {
  return supervisor.directory() / absl::StrCat("worker-", rank, ".sock");
}

}  // namespace

Variables Launching::MemberVariables() const {
  Variables variables = options.credentials.Variables(credentials.ForJob(options.job).token);
  variables["SHARDKEEP_LOG_FORMAT"] = options.log_format;
  return variables;
}

absl::StatusOr<Child> Launching::StartCoordinator(const std::string& address) const {
  Variables variables = options.credentials.Variables(credentials.token);
  if (const char* port = "SHARDKEEP_COORDINATOR_METRICS_PORT"; std::getenv(port) == nullptr) {
    variables[port] = "0";
  }
  return StartDaemon(
      "the coordinator",
      {"shardkeep-coordinator", "--listen=" + address,
       "--state=" + (supervisor.directory() / "coordinator.db").string(),
       absl::StrCat("--lease=", options.lease), "--log-format=" + options.log_format},
      std::move(variables), supervisor);
}

absl::StatusOr<Child> Launching::StartWorker(int rank, int local) const {
  Variables variables = WorkerVariables(options, local);
  variables.merge(MemberVariables());
  return StartDaemon(
      absl::StrCat("rank ", rank, "'s worker"),
      {"shardkeep-worker", "--coordinator=" + options.coordinator, "--job=" + options.job,
       absl::StrCat("--rank=", rank), absl::StrCat("--local-rank=", local),
       absl::StrCat("--world-size=", options.members * options.nodes),
       "--socket=" + SocketOf(rank, supervisor)},
      std::move(variables), supervisor, /*heeds_sigterm=*/true);
}

absl::StatusOr<Child> Launching::StartTrainer(int rank, int local, const v1::Job& job) const {
  std::vector<int> roster = RosterOf(job);
  if (std::ranges::count(roster, rank) == 0) roster.push_back(rank);
  const std::string place = absl::StrCat(std::ranges::find(roster, rank) - roster.begin());
  const std::string size = absl::StrCat(roster.size());
  const std::string& first = job.members(roster.front()).master_address();
  SK_ASSIGN_OR_RETURN(const Address master,
                      Address::Parse(first.empty() ? job.master_address() : first));
  Variables variables = {{"RANK", place},
                         {"WORLD_SIZE", size},
                         {"LOCAL_RANK", absl::StrCat(local)},
                         {"LOCAL_WORLD_SIZE", absl::StrCat(options.members)},
                         {"MASTER_ADDR", master.host},
                         {"MASTER_PORT", absl::StrCat(master.port)},
                         {"PADDLE_TRAINER_ID", place},
                         {"PADDLE_TRAINERS_NUM", size},
                         {"SHARDKEEP_COORDINATOR", options.coordinator},
                         {"SHARDKEEP_WORKER", embedded ? "" : "unix:" + SocketOf(rank, supervisor)},
                         {"SHARDKEEP_MEMBER", absl::StrCat(rank)},
                         {"SHARDKEEP_RESTART_EPOCH", absl::StrCat(job.restart_epoch())},
                         {"SHARDKEEP_START", absl::StrCat(job.serial())},
                         {"SHARDKEEP_TIMEOUT", absl::StrCat(options.timeout)},
                         {"SHARDKEEP_JOB", options.job}};
  if (options.spares > 0) variables["SHARDKEEP_IMPORTS"] = supervisor.directory();
  variables.merge(MemberVariables());
  if (embedded) variables.merge(WorkerVariables(options, 0));
  // Left alone, every trainer would start a thread for every core.
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    variables["OMP_NUM_THREADS"] = absl::StrCat(std::max(1, AvailableCores() / options.members));
  }
  return spares->StartTrainer(absl::StrCat("rank ", rank, "'s trainer"), local,
                              {trainer_words, std::move(variables), supervisor.process_group()});
}

bool Launching::Drain(const std::vector<int>& ranks) const {
  v1::DrainRequest request;
  request.set_job(options.job);
  request.mutable_ranks()->Add(ranks.begin(), ranks.end());
  request.set_if_spare(true);
  return client->Call(request, ShortCall()).ok();
}

}  // namespace shardkeep
