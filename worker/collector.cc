#include "worker/collector.h"

#include "common/layout.h"
#include "common/wire.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kCallTimeout = absl::Seconds(2);
constexpr absl::Duration kNewsInterval = absl::Milliseconds(500);
constexpr absl::Duration kPause = absl::Milliseconds(20);

}  // namespace

Collector::~Collector() {
  abandoned_ = true;
  peers_.Abort();
}

void Collector::Serve(v1::Collect collect, Reply reply) {
  thread_.Enqueue([this, collect = std::move(collect), reply = std::move(reply)](Span&) {
    v1::WorkerMessage message;
    v1::Collected& collected = *message.mutable_collected();
    collected.set_number(collect.number());
    if (auto result = Run(collect); result.ok()) {
      collected.mutable_values()->Swap(result->mutable_values());
    } else {
      *collected.mutable_error() = ToProto(result.status());
    }
    reply(std::move(message));
  });
}

absl::StatusOr<v1::PoolResponse> Collector::Run(const v1::Collect& collect) {
  const std::string key = collect.in_step()
                              ? absl::StrCat("step/", collect.generation(), "/", collect.number())
                              : absl::StrCat("script/", collect.number());
  const uint64_t first_generation = surroundings_.membership.job_news().generation();
  const Deadline deadline(surroundings_.options.timeout);
  std::optional<Deadline> fresh(kNewsInterval);
  std::vector<int> missing;
  while (!abandoned_ && !deadline.passed()) {
    const uint64_t generation = surroundings_.membership.job_news().generation();
    if (collect.generation() != 0 && generation > collect.generation()) return v1::PoolResponse();
    if (!job_ || fresh->passed() || job_->keeping().generation() < collect.generation()) {
      if (auto job = surroundings_.membership.FetchJob(); job.ok()) job_ = *std::move(job);
      fresh.emplace(kNewsInterval);
    }
    std::optional<v1::PoolResponse> result;
    if (job_ && !collect.in_step() && (replaying_ || generation != first_generation)) {
      result = LookUp(key);
    }
    if (!result) {
      SK_ASSIGN_OR_RETURN(result, Try(key, collect, missing));
    }
    if (result && !collect.in_step()) surroundings_.pools.Log(key, *result);
    if (result) return *std::move(result);
  }
  return Aborted("gave up waiting for ", missing.empty() ? "the coordinator" : NameRanks(missing),
                 " in a collective. Make the same ones on every rank, or raise --timeout.");
}

Collector::Outcome Collector::Try(const std::string& key, const v1::Collect& collect,
                                  std::vector<int>& missing) {
  const std::vector<int> roster = job_ ? RosterOf(*job_) : std::vector<int>();
  const auto own = std::ranges::find(roster, surroundings_.options.rank);
  absl::StatusOr<v1::PoolResponse> response = Unavailable();
  if (own != roster.end()) {
    v1::PoolRequest request;
    request.set_job(surroundings_.options.job);
    request.set_key(key);
    request.set_members(static_cast<int>(roster.size()));
    request.set_member(static_cast<int>(own - roster.begin()));
    request.set_value(collect.value());
    const std::string& address = job_->members(roster.front()).worker().peer_address();
    if (!address.empty()) response = peers_.Call(address, request, kCallTimeout);
    missing = {roster.front()};
  }
  if (absl::IsInvalidArgument(response.status())) return response.status();
  if (response.ok() && response->missing().empty()) return *std::move(response);
  if (response.ok()) {
    missing.clear();
    for (const int member : response->missing()) missing.push_back(roster.at(member));
  } else {
    absl::SleepFor(kPause);
  }
  // What is known of the job is older than that answer, so they have not taken part and left since.
  if (job_) SK_RETURN_IF_ERROR(CheckAwaited(missing));
  return std::nullopt;
}

std::optional<v1::PoolResponse> Collector::LookUp(const std::string& key) {
  if (auto logged = surroundings_.pools.Logged(key)) return logged;
  v1::PoolRequest request;
  request.set_job(surroundings_.options.job);
  request.set_key(key);
  for (const v1::Member& member : job_->members()) {
    if (!HasWorker(member) || !member.has_worker()) continue;
    auto response = peers_.Call(member.worker().peer_address(), request, kCallTimeout);
    if (response.ok() && !response->values().empty()) return *std::move(response);
  }
  return std::nullopt;
}

absl::Status Collector::CheckAwaited(const std::vector<int>& ranks) const {
  for (const int rank : ranks) {
    const v1::Member& member = job_->members(rank);
    const bool returns = job_->has_keeping() && member.state() != v1::MEMBER_STATE_FINISHED;
    if (!HasEnded(member) || returns) continue;
    return Aborted(member.reason(), ", and so takes no part in a collective. Look at its output.");
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
