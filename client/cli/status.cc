#include "common/status.h"

#include <algorithm>
#include <array>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "common/base/logging.h"
#include "common/sharding/division.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

using Json = nlohmann::ordered_json;

bool IsPlanned(const v1::Model& model) { return model.plan_digest() != 0; }

Json PidOrNull(int pid) { return pid == 0 ? Json() : Json(pid); }

// Returns the rank that holds the twin of this rank's shard.
std::optional<int> TwinRank(const v1::Job& job, const v1::Model& model, int rank) {
  const v1::Layout& layout = job.keeping().layout();
  const auto place = job.keeping().model_id() == model.id() ? PlaceOf(layout, rank) : std::nullopt;
  const auto twin = place ? TwinOf(layout, *place) : std::nullopt;
  return twin ? std::optional(layout.holders(*twin).rank()) : std::nullopt;
}

std::string TimeOf(const v1::Event& event, const char* format, absl::TimeZone zone) {
  return absl::FormatTime(format, absl::FromUnixMillis(event.unix_ms()), zone);
}

Json ToJson(const v1::Keeping& keeping) {
  constexpr std::array kPhases = {"running", "settling", "moving", "stopping"};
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
          {"step", member.progress().steps()},
          {"waiting_seconds", static_cast<double>(member.progress().waiting_ms()) / 1000},
          {"awaited_seconds", static_cast<double>(member.progress().awaited_ms()) / 1000},
          {"host", worker.hostname()},
          {"worker_pid", PidOrNull(worker.pid())},
          {"trainer_pid", PidOrNull(member.trainer_pid())},
          {"metrics_address", worker.metrics_address()},
          {"peer_address", worker.peer_address()},
          {"reason", member.reason()}};
}

Json ToJson(const v1::Job& job, const v1::Group& group, const v1::Model& model) {
  Json out = {{"name", model.name()}, {"phase", NameOf(model.phase())}};
  if (IsPlanned(model)) {
    out["level"] = std::string(NameOf(static_cast<Level>(model.level())));
    out["transport"] = NameOf(model.transport());
    out["parameters"] = model.parameters();
    out["buckets"] = model.buckets();
    const Division division(model.cells(), group.ranks_size());
    for (int participant = 0; participant < group.ranks_size(); ++participant) {
      const std::optional<int> twin = TwinRank(job, model, group.ranks(participant));
      out["shards"].push_back({{"slice", division.SliceOf(participant)},
                               {"owner", group.ranks(participant)},
                               {"twin", twin ? Json(*twin) : Json()}});
      if (model.cells().empty()) continue;
      const v1::Cell& cell = division.cell(participant);
      out["shards"].back().update({{"part", cell.part()},
                                   {"shard_group", cell.shard_group()},
                                   {"pipeline_stage", cell.stage()}});
    }
  }
  if (model.has_error()) out["error"] = model.error().message();
  return out;
}

Json ToJson(const v1::Job& job, const v1::GetStatusResponse& status) {
  Json out = {{"job", job.name()}, {"members", Json::array()}, {"groups", Json::array()}};
  out["former_members"] = Json::array();
  const std::vector<int> roster = RosterOf(job);
  for (const v1::Member& member : job.members()) {
    const bool former = member.roster_state() == v1::ROSTER_STATE_REMOVED;
    out[former ? "former_members" : "members"].push_back(ToJson(member, roster));
  }
  out["keeping"] = job.has_keeping() ? ToJson(job.keeping()) : Json();
  if (job.job_failure().has_error()) out["error"] = job.job_failure().error().message();
  for (const v1::Group& group : job.groups()) {
    Json models = Json::array();
    for (const v1::Model& model : group.models()) {
      if (!model.reshard_channel()) models.push_back(ToJson(job, group, model));
    }
    out["groups"].push_back({{"ranks", std::vector(group.ranks().begin(), group.ranks().end())},
                             {"generation", group.generation()},
                             {"models", models}});
  }
  out["events"] = Json::array();
  for (const v1::Event& event : status.events()) {
    if (event.job() != job.name()) continue;
    out["events"].push_back({{"time", TimeOf(event, "%Y-%m-%dT%H:%M:%E3SZ", absl::UTCTimeZone())},
                             {"text", event.text()}});
  }
  return out;
}

void PrintJson(const StatusOptions& options, const v1::GetStatusResponse& status) {
  Json out = ToJson(status.jobs().empty() ? v1::Job() : *status.jobs().rbegin(), status);
  out["coordinator"] = {{"pid", status.pid()},
                        {"address", options.target.coordinator},
                        {"metrics_address", status.metrics_address()},
                        {"version", status.version()},
                        {"lease_seconds", static_cast<double>(status.lease_ms()) / 1000}};
  out["jobs"] = Json::array();
  for (const v1::Job& job : status.jobs()) out["jobs"].push_back(ToJson(job, status));
  std::cout << out.dump(2, ' ', false, Json::error_handler_t::replace) << "\n";
}

// Escapes control characters, since much of the text comes from other processes.
template <typename... Values>
void PrintLine(const absl::FormatSpec<Values...>& format, const Values&... values) {
  std::cout << Printable(absl::StrFormat(format, values...)) << "\n";
}

void PrintMembers(const v1::Job& job) {
  static constexpr absl::string_view kRow = "  %-5s %-9s %-8s %-20s %-8s %-8s %s";
  const auto pid = [](int value) { return value == 0 ? "-" : absl::StrCat(value); };
  PrintLine(kRow, "RANK", "STATE", "STEP", "HOST", "WORKER", "TRAINER", "METRICS");
  for (const v1::Member& member : job.members()) {
    const v1::WorkerInfo& worker = member.worker();
    PrintLine(kRow, absl::StrCat(member.rank()), StateOf(member),
              absl::StrCat(member.progress().steps()), worker.hostname(), pid(worker.pid()),
              pid(member.trainer_pid()),
              HasWorker(member) && worker.pid() != 0
                  ? absl::StrCat("http://", worker.metrics_address(), "/metrics")
                  : "-");
  }
  for (const v1::Member& member : job.members()) {
    if (member.state() == v1::MEMBER_STATE_FAILED || member.state() == v1::MEMBER_STATE_LOST) {
      PrintLine("  %s", member.reason());
    }
  }
  if (const std::string wait = DescribeWait(job); !wait.empty()) PrintLine("  %s", wait);
}

void PrintModel(const v1::Job& job, const v1::Group& group, const v1::Model& model) {
  if (model.reshard_channel()) return PrintLine("    reshards tensors");
  PrintLine("    \"%s\" is %s%s", model.name(), NameOf(model.phase()),
            IsPlanned(model) ? absl::StrFormat(": %d parameters in %d bucket(s), level %s, over %s",
                                               model.parameters(), model.buckets(),
                                               NameOf(static_cast<Level>(model.level())),
                                               NameOf(model.transport()))
                             : "");
  if (model.has_error()) return PrintLine("      %s", model.error().message());
  const Division division(model.cells(), group.ranks_size());
  for (int participant = 0; participant < group.ranks_size() && IsPlanned(model); ++participant) {
    const std::optional<int> twin = TwinRank(job, model, group.ranks(participant));
    const v1::Cell& cell = division.cell(participant);
    PrintLine("      rank %d owns slice %d of each bucket%s%s", group.ranks(participant),
              division.SliceOf(participant),
              division.parts() > 1
                  ? absl::StrCat(" of part ", cell.part(), " (stage ", cell.stage(), ")")
                  : "",
              twin ? absl::StrCat(", with a twin on rank ", *twin) : "");
  }
}

void PrintJob(const v1::Job& job, const v1::GetStatusResponse& status) {
  constexpr int kEventsShown = 10;
  std::cout << "\n";
  PrintLine("job %s", job.name());
  PrintMembers(job);
  if (const v1::Keeping& keeping = job.keeping(); job.has_keeping()) {
    const std::string phase = DescribePhase(keeping);
    PrintLine("  its state is kept, %s twins%s", TwinOf(keeping.layout(), 0) ? "with" : "without",
              phase.empty() ? "" : ", and it is " + phase);
  }
  if (job.job_failure().has_error()) PrintLine("  %s", job.job_failure().error().message());
  for (const v1::Group& group : job.groups()) {
    PrintLine("  group of %s, generation %d",
              NameRanks(std::vector(group.ranks().begin(), group.ranks().end())),
              group.generation());
    for (const v1::Model& model : group.models()) PrintModel(job, group, model);
  }
  int64_t left = std::ranges::count(status.events(), job.name(), &v1::Event::job);
  if (left > 0) PrintLine("  recent events");
  for (const v1::Event& event : status.events()) {
    if (event.job() != job.name() || left-- > kEventsShown) continue;
    PrintLine("    %s  %s", TimeOf(event, "%m-%d %H:%M:%S", absl::LocalTimeZone()), event.text());
  }
}

}  // namespace

void StatusOptions::AddTo(Flags& flags) {
  target.AddTo(flags, "The job to show; by default all");
  flags.AddSwitch({"--json", "Print JSON, with the newest job at the top level"}, json);
}

absl::Status ShowStatus(const StatusOptions& options) {
  SK_ASSIGN_OR_RETURN(const Target target, Target::Connect(options.target));
  SK_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, target.Status());
  if (options.json) {
    PrintJson(options, status);
    return absl::OkStatus();
  }
  PrintLine("coordinator %s (process %d, version %s)", options.target.coordinator, status.pid(),
            status.version());
  if (!status.metrics_address().empty()) {
    PrintLine("  http://%s/metrics, and /targets for Prometheus", status.metrics_address());
  }
  if (status.jobs().empty()) PrintLine("no jobs");
  for (const v1::Job& job : status.jobs()) PrintJob(job, status);
  return absl::OkStatus();
}

}  // namespace shardkeep
