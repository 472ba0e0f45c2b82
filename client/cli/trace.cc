#include <algorithm>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/cli/say.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {
namespace {

using Json = nlohmann::ordered_json;
using TraceSpan = v1::InspectResponse::Span;

// Shows one member as a process, and its stages as threads. The spans of a thread must not overlap,
// so a stage whose spans do gets several threads.
class Tracks {
 public:
  Tracks(int rank, int64_t offset_ns, Json& events)
      : rank_(rank), offset_ns_(offset_ns), events_(events) {}

  // Add spans in the order of their start times.
  void Add(const TraceSpan& span) {
    auto track = std::ranges::find_if(tracks_, [&](const Track& other) {
      return other.name == span.name() && other.end_ns <= span.start_ns();
    });
    if (track == tracks_.end()) {
      track = tracks_.insert(track, {span.name(), 0});
      Name("thread_name", Id(track), span.name() == "blocked" ? "trainer blocked" : span.name());
    }
    track->end_ns = span.end_ns();
    const int64_t begun_ns = std::min(span.start_ns() + span.peer_wait_ns(), span.end_ns());
    Slice("waiting for peers", Id(track), span.start_ns(), begun_ns, 0);
    Slice(span.name(), Id(track), begun_ns, span.end_ns(), span.bytes());
  }

  void Name(const char* what, int64_t thread, const std::string& name) {
    events_.push_back({{"ph", "M"},
                       {"name", what},
                       {"pid", rank_ + 1},
                       {"tid", thread},
                       {"args", {{"name", name}}}});
  }

 private:
  struct Track {
    std::string name;
    int64_t end_ns;
  };

  // Ids must be nonzero and unique across processes, since Perfetto takes zero for the idle task,
  // and equal ids for one thread.
  int64_t Id(std::vector<Track>::iterator track) const {
    return (int64_t{rank_} + 1) * 10'000 + (track - tracks_.begin());
  }

  void Slice(const std::string& name, int64_t thread, int64_t start_ns, int64_t end_ns,
             int64_t bytes) {
    // Both ends are whole microseconds, so that rounding cannot make neighbours overlap.
    const int64_t start = (start_ns + offset_ns_) / 1000;
    const int64_t end = (end_ns + offset_ns_) / 1000;
    if (end <= start) return;
    Json slice = {{"ph", "X"},     {"name", name}, {"pid", rank_ + 1},
                  {"tid", thread}, {"ts", start},  {"dur", end - start}};
    if (bytes != 0) slice["args"]["bytes"] = bytes;
    events_.push_back(std::move(slice));
  }

  const int rank_;
  const int64_t offset_ns_;
  Json& events_;
  std::vector<Track> tracks_;
};

}  // namespace

void TraceOptions::AddTo(Flags& flags) {
  target.AddTo(flags);
  flags.Add({"OUTPUT,-o,--output", "The file to write"}, output);
  flags.Add({"--seconds", "How far back it goes, as far as the workers remember"}, seconds, 0.001,
            86400.0);
}

absl::Status WriteTrace(const TraceOptions& options) {
  SK_ASSIGN_OR_RETURN(Target target, Target::Connect(options.target));
  SK_ASSIGN_OR_RETURN(const v1::Job job, target.FindJob());
  auto readings = target.Inspect(job, absl::Seconds(options.seconds));
  Json events = Json::array();
  int64_t spans = 0;
  for (auto& [rank, reading] : readings) {
    if (!reading.ok()) {
      Say(absl::StrCat("rank ", rank, " is left out: ", reading.status().message()));
      continue;
    }
    auto& own = *reading->response.mutable_spans();
    std::stable_sort(
        own.pointer_begin(), own.pointer_end(),
        [](const TraceSpan* a, const TraceSpan* b) { return a->start_ns() < b->start_ns(); });
    Tracks tracks(rank, reading->local_ns - reading->response.now_ns(), events);
    tracks.Name("process_name", 0,
                absl::StrCat("rank ", rank, " on ", job.members(rank).worker().hostname()));
    for (const TraceSpan& span : own) tracks.Add(span);
    spans += own.size();
  }
  if (spans == 0) {
    return Refused("no worker of job \"", job.name(), "\" has reported any work in the last ",
                   options.seconds, " s. Trace a job that is training, or raise --seconds.");
  }
  std::ofstream file(options.output);
  file << Json{{"traceEvents", std::move(events)}, {"displayTimeUnit", "ms"}}.dump(
      -1, ' ', false, Json::error_handler_t::replace);
  if (!file.flush()) {
    return Unavailable(SystemError("cannot write ", options.output).message(),
                       ". Change --output.");
  }
  std::cout << "wrote " << spans << " spans to " << options.output << ". Open it in Perfetto.\n";
  return absl::OkStatus();
}

}  // namespace shardkeep
