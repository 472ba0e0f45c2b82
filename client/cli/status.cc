#include "client/cli/status.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "common/coordinator_client.h"
#include "common/layout.h"
#include "common/status.h"
#include "common/wire.h"

namespace shardkeep {
namespace {

using Json = nlohmann::ordered_json;

bool IsPlanned(const v1::Model& model) { return model.plan_digest() != 0; }

Json PidOrNull(int pid) { return pid == 0 ? Json() : Json(pid); }

// One that is on its way in or out is called that.
std::string StateOf(const v1::Member& member) {
  if (!HasWorker(member) || member.tenure() == v1::TENURE_HELD) return NameOf(member.state());
  if (member.tenure() == v1::TENURE_ENDED) return "left";
  if (member.tenure() == v1::TENURE_SPARE) return "spare";
  return member.tenure() == v1::TENURE_LEAVING ? "leaving" : "joining";
}

Json ToJson(const v1::Keeping& keeping) {
  constexpr std::array kPhases = {"running", "settling", "moving"};
  Json twins = Json::object();
  const std::vector<int> ranks = RanksOf(keeping.layout());
  for (int place = 0; place < std::ssize(ranks); ++place) {
    const std::optional<int> twin = TwinOf(keeping.layout(), place);
    if (twin) twins[absl::StrCat(ranks[place])] = ranks[*twin];
  }
  return {{"phase", kPhases.at(keeping.phase())}, {"twins", twins}, {"cause", keeping.cause()}};
}

Json ToJson(const v1::Member& member, const std::vector<int>& roster) {
  const auto place = std::ranges::find(roster, member.rank());
  const v1::WorkerInfo& worker = member.worker();
  return {{"rank", member.rank()},
          {"trainer_rank", place == roster.end() ? Json() : Json(place - roster.begin())},
          {"state", StateOf(member)},
          {"host", worker.hostname()},
          {"worker_pid", PidOrNull(worker.pid())},
          {"trainer_pid", PidOrNull(member.trainer_pid())},
          {"metrics_address", worker.metrics_address()},
          {"peer_address", worker.peer_address()},
          {"reason", member.reason()}};
}

Json ToJson(const v1::Model& model) {
  Json out = {{"name", model.name()}, {"phase", NameOf(model.phase())}};
  if (IsPlanned(model)) {
    out["level"] = std::string(NameOf(static_cast<Level>(model.level())));
    out["transport"] = NameOf(model.transport());
    out["parameters"] = model.parameters();
    out["buckets"] = model.buckets();
  }
  if (model.has_error()) out["error"] = model.error().message();
  return out;
}

Json ToJson(const v1::Job& job) {
  Json out = {{"job", job.name()}, {"members", Json::array()}, {"groups", Json::array()}};
  out["former_members"] = Json::array();
  const std::vector<int> roster = RosterOf(job);
  for (const v1::Member& member : job.members()) {
    const bool former = member.tenure() == v1::TENURE_ENDED;
    out[former ? "former_members" : "members"].push_back(ToJson(member, roster));
  }
  out["keeping"] = job.has_keeping() ? ToJson(job.keeping()) : Json();
  if (job.downfall().has_error()) out["error"] = job.downfall().error().message();
  for (const v1::Group& group : job.groups()) {
    Json models = Json::array();
    for (const v1::Model& model : group.models()) models.push_back(ToJson(model));
    out["groups"].push_back({{"ranks", std::vector(group.ranks().begin(), group.ranks().end())},
                             {"generation", group.generation()},
                             {"models", models}});
  }
  return out;
}

void PrintJson(const StatusOptions& options, const v1::GetStatusResponse& status) {
  Json out = ToJson(status.jobs().empty() ? v1::Job() : *status.jobs().rbegin());
  out["coordinator"] = {{"pid", status.pid()},
                        {"address", options.coordinator},
                        {"version", status.version()},
                        {"lease_seconds", static_cast<double>(status.lease_ms()) / 1000}};
  out["jobs"] = Json::array();
  for (const v1::Job& job : status.jobs()) out["jobs"].push_back(ToJson(job));
  std::cout << out.dump(2, ' ', false, Json::error_handler_t::replace) << "\n";
}

void PrintJob(const v1::Job& job) {
  static constexpr absl::string_view kRow = "  %-5s %-9s %-20s %-8s %-8s %s\n";
  const auto pid = [](int value) { return value == 0 ? "-" : absl::StrCat(value); };
  absl::PrintF("\njob %s\n", job.name());
  absl::PrintF(kRow, "RANK", "STATE", "HOST", "WORKER", "TRAINER", "METRICS");
  for (const v1::Member& member : job.members()) {
    const v1::WorkerInfo& worker = member.worker();
    absl::PrintF(kRow, absl::StrCat(member.rank()), StateOf(member), worker.hostname(),
                 pid(worker.pid()), pid(member.trainer_pid()),
                 HasWorker(member) && worker.pid() != 0
                     ? absl::StrCat("http://", worker.metrics_address(), "/metrics")
                     : "-");
  }
  for (const v1::Member& member : job.members()) {
    if (member.state() == v1::MEMBER_STATE_FAILED || member.state() == v1::MEMBER_STATE_LOST) {
      absl::PrintF("  %s\n", member.reason());
    }
  }
  if (job.has_keeping()) {
    const v1::Keeping& keeping = job.keeping();
    absl::PrintF(
        "  its state is kept, %s twins%s\n", TwinOf(keeping.layout(), 0) ? "with" : "without",
        keeping.phase() == v1::Keeping::PHASE_RUNNING ? ""
                                                      : ", and recovers after: " + keeping.cause());
  }
  if (job.downfall().has_error()) absl::PrintF("  %s\n", job.downfall().error().message());
  for (const v1::Group& group : job.groups()) {
    absl::PrintF("  group of %s, generation %d\n",
                 NameRanks(std::vector(group.ranks().begin(), group.ranks().end())),
                 group.generation());
    for (const v1::Model& model : group.models()) {
      absl::PrintF("    \"%s\" is %s", model.name(), NameOf(model.phase()));
      if (IsPlanned(model)) {
        absl::PrintF(": %d parameters in %d bucket(s), level %s, over %s", model.parameters(),
                     model.buckets(), NameOf(static_cast<Level>(model.level())),
                     NameOf(model.transport()));
      }
      absl::PrintF("%s\n", model.has_error() ? "\n      " + model.error().message() : "");
    }
  }
}

absl::StatusOr<v1::GetStatusResponse> Fetch(const StatusOptions& options) {
  SK_ASSIGN_OR_RETURN(const Address address, Address::Parse(options.coordinator));
  v1::GetStatusRequest request;
  request.set_job(options.job);
  return CoordinatorClient(address).Call(request,
                                         {.timeout = absl::Seconds(5), .await_coordinator = false});
}

}  // namespace

void StatusOptions::AddTo(Flags& flags) {
  flags.Add({"--coordinator", "HOST:PORT of the coordinator", "SHARDKEEP_COORDINATOR"},
            coordinator);
  flags.Add({"--job", "The job to show; by default all", "SHARDKEEP_JOB"}, job);
  flags.AddSwitch({"--json", "Print JSON, with the newest job at the top level"}, json);
}

int ShowStatus(const StatusOptions& options) {
  const auto status = Fetch(options);
  if (!status.ok()) {
    std::cerr << "shardkeep: " << status.status().message() << "\n";
    return 1;
  }
  if (options.json) {
    PrintJson(options, *status);
    return 0;
  }
  absl::PrintF("coordinator %s (process %d, version %s)\n", options.coordinator, status->pid(),
               status->version());
  if (status->jobs().empty()) absl::PrintF("no jobs\n");
  for (const v1::Job& job : status->jobs()) PrintJob(job);
  return 0;
}

}  // namespace shardkeep
