#include "client/cli/target.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "common/base/clock.h"
#include "common/net/local_secret.h"
#include "common/net/peer_client.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kCallTimeout = absl::Seconds(5);
constexpr size_t kCallsAtOnce = 32;

absl::StatusOr<Reading> Read(PeerClient& peers, const std::string& address,
                             v1::InspectRequest request, absl::Duration trace) {
  // The first call connects, so only the second's round trip tells the clocks' difference.
  SK_RETURN_IF_ERROR(peers.Call(address, request, kCallTimeout).status());
  const int64_t sent_ns = NowNs();
  SK_ASSIGN_OR_RETURN(v1::InspectResponse response, peers.Call(address, request, kCallTimeout));
  const int64_t offset_ns = (sent_ns + NowNs()) / 2 - response.now_ns();
  if (trace > absl::ZeroDuration()) {
    request.set_trace_ns(absl::ToInt64Nanoseconds(trace));
    SK_ASSIGN_OR_RETURN(response, peers.Call(address, request, kCallTimeout));
  }
  const int64_t local_ns = response.now_ns() + offset_ns;
  return Reading{std::move(response), local_ns};
}

}  // namespace

std::string StateOf(const v1::Member& member) {
  const v1::RosterState state = member.roster_state();
  if (member.silent()) return NameOf(v1::MEMBER_STATE_LOST);
  if (!HasWorker(member) || state == v1::ROSTER_STATE_ACTIVE) return NameOf(member.state());
  if (state == v1::ROSTER_STATE_REMOVED) return "left";
  if (state == v1::ROSTER_STATE_SPARE) return "spare";
  return state == v1::ROSTER_STATE_LEAVING ? "leaving" : "joining";
}

std::string DescribeWait(const v1::Job& job) {
  std::vector<int> silent;
  std::vector<int> awaited;
  int64_t longest_ms = 0;
  for (const v1::Member& member : job.members()) {
    if (member.silent()) silent.push_back(member.rank());
    if (member.progress().awaited_ms() > 0) awaited.push_back(member.rank());
    longest_ms = std::max(longest_ms, member.progress().awaited_ms());
  }
  if (!silent.empty()) {
    return absl::StrCat("waiting for the worker of ", NameRanks(silent), " to be heard again");
  }
  if (awaited.empty()) return "";
  const absl::Duration length = absl::Milliseconds(longest_ms);
  return absl::StrCat("waiting for ", NameRanks(awaited), " since ",
                      absl::FormatTime("%H:%M:%S", absl::Now() - length, absl::LocalTimeZone()),
                      " (", absl::FormatDuration(absl::Ceil(length, absl::Seconds(1))), ")");
}

std::string DescribePhase(const v1::Keeping& keeping) {
  if (keeping.phase() == v1::Keeping::PHASE_RUNNING) return "";
  return keeping.phase() == v1::Keeping::PHASE_STOPPING
             ? "saving to stop, after: " + keeping.stop_reason()
             : "recovering after: " + keeping.cause();
}

void TargetOptions::AddTo(Flags& flags, const std::string& job_help) {
  flags.Add({"--coordinator", "HOST:PORT of the coordinator", "SHARDKEEP_COORDINATOR"},
            coordinator);
  flags.Add({"--job", job_help, "SHARDKEEP_JOB"}, job);
  credentials.AddTo(flags, /*listens=*/false);
}

absl::StatusOr<Target> Target::Connect(const TargetOptions& options) {
  Target target;
  target.job_ = options.job;
  SK_ASSIGN_OR_RETURN(const Address address, Address::Parse(options.coordinator));
  SK_ASSIGN_OR_RETURN(target.credentials_, options.credentials.Load());
  LocalSecret::Complete(target.credentials_, address);
  if (!options.job.empty()) target.credentials_ = target.credentials_.ForJob(options.job);
  target.client_ = std::make_unique<CoordinatorClient>(address, target.credentials_);
  return target;
}

absl::StatusOr<v1::GetStatusResponse> Target::Status() const {
  v1::GetStatusRequest request;
  request.set_job(job_);
  request.set_events(true);
  return client_->Call(request, {.timeout = kCallTimeout, .await_coordinator = false});
}

absl::StatusOr<v1::Job> Target::FindJob() {
  SK_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, Status());
  std::vector<v1::Job> jobs(status.jobs().begin(), status.jobs().end());
  std::erase_if(jobs, [&](const v1::Job& job) {
    return job_.empty() && std::ranges::none_of(job.members(), IsHeard);
  });
  if (jobs.empty()) return Invalid("the coordinator runs no job. Start one with `shardkeep run`.");
  if (jobs.size() > 1) {
    return Invalid("the coordinator runs ", jobs.size(), " jobs. Name one with --job.");
  }
  job_ = jobs.front().name();
  return jobs.front();
}

std::map<int, absl::StatusOr<Reading>> Target::Inspect(const v1::Job& job,
                                                       absl::Duration trace) const {
  std::map<int, absl::StatusOr<Reading>> readings;
  std::vector<std::pair<const std::string*, absl::StatusOr<Reading>*>> calls;
  for (const v1::Member& member : job.members()) {
    if (!HasWorker(member) || !member.has_worker()) continue;
    calls.emplace_back(&member.worker().peer_address(), &readings[member.rank()]);
  }
  v1::InspectRequest request;
  request.set_job(job.name());
  PeerClient peers(credentials_.ForJob(job.name()));
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads;
  while (threads.size() < std::min(kCallsAtOnce, calls.size())) {
    threads.emplace_back([&] {
      for (size_t call = 0; (call = next++) < calls.size();) {
        *calls[call].second = Read(peers, *calls[call].first, request, trace);
      }
    });
  }
  threads.clear();
  return readings;
}

}  // namespace shardkeep
