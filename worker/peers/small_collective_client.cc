#include "worker/peers/small_collective_client.h"

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kCallTimeout = absl::Seconds(2);
constexpr absl::Duration kRefreshInterval = absl::Milliseconds(500);
constexpr absl::Duration kPause = absl::Milliseconds(20);

}  // namespace

SmallCollectiveClient::~SmallCollectiveClient() {
  abandoned_ = true;
  peers_.Abort();
}

void SmallCollectiveClient::Serve(v1::Collect collect, Reply reply) {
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

absl::StatusOr<v1::AllGatherResponse> SmallCollectiveClient::Run(const v1::Collect& collect) {
  const uint64_t first_generation = membership_.job_view().generation();
  // In a job that keeps its model, a rank that hangs is restarted at the timeout, and then comes.
  const Deadline deadline(options_.timeout * (first_generation == 0 ? 1 : 2));
  std::optional<Deadline> fresh(kRefreshInterval);
  std::vector<int> missing;
  while (!abandoned_ && !deadline.passed()) {
    const uint64_t generation = membership_.job_view().generation();
    if (collect.generation() != 0 && generation > collect.generation())
      return v1::AllGatherResponse();
    if (!job_ || fresh->passed() || job_->keeping().generation() < collect.generation()) {
      if (auto job = membership_.FetchJob(); job.ok()) job_ = *std::move(job);
      fresh.emplace(kRefreshInterval);
    }
    std::optional<v1::AllGatherResponse> result;
    if (job_ && !collect.in_step() && (replaying_ || generation != first_generation)) {
      SK_ASSIGN_OR_RETURN(result, LookUp(collect.number()));
    }
    if (!result) {
      SK_ASSIGN_OR_RETURN(result, Try(collect, missing));
    }
    if (result && !collect.in_step()) own_server_.Log(collect.number(), *result);
    if (result) return *std::move(result);
  }
  return Aborted("gave up waiting for ", missing.empty() ? "the coordinator" : NameRanks(missing),
                 " in a collective. Make the same ones on every rank, or raise --timeout.");
}

// Trainers that have been restarted together must not meet what their predecessors have sent.
std::string SmallCollectiveClient::KeyOf(const v1::Collect& collect) {
  if (collect.in_step()) return absl::StrCat("step/", collect.generation(), "/", collect.number());
  if (!epoch_) epoch_ = job_->restart_epoch();
  return absl::StrCat(SmallCollectiveServer::KeyInScript(collect.number()), "/", *epoch_);
}

SmallCollectiveClient::Outcome SmallCollectiveClient::Try(const v1::Collect& collect,
                                                          std::vector<int>& missing) {
  const std::vector<int> roster = job_ ? RosterOf(*job_) : std::vector<int>();
  const auto own = std::ranges::find(roster, options_.rank);
  absl::StatusOr<v1::AllGatherResponse> response = Unavailable();
  if (own != roster.end()) {
    v1::AllGatherRequest request;
    request.set_job(options_.job);
    request.set_key(KeyOf(collect));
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
  // `job_` is older than the response, so a member that it shows as ended cannot have taken part.
  if (job_) SK_RETURN_IF_ERROR(CheckAwaited(missing));
  return std::nullopt;
}

SmallCollectiveClient::Outcome SmallCollectiveClient::LookUp(uint64_t number) {
  absl::StatusOr<v1::AllGatherResponse> logged = own_server_.Logged(number);
  if (logged.ok() && !logged->values().empty()) return *std::move(logged);
  absl::Status not_kept = logged.status();
  v1::AllGatherRequest request;
  request.set_job(options_.job);
  request.set_key(SmallCollectiveServer::KeyInScript(number));
  for (const v1::Member& member : job_->members()) {
    if (!HasWorker(member) || !member.has_worker()) continue;
    auto response = peers_.Call(member.worker().peer_address(), request, kCallTimeout);
    if (response.ok() && !response->values().empty()) return *std::move(response);
    if (absl::IsResourceExhausted(response.status())) not_kept.Update(response.status());
  }
  SK_RETURN_IF_ERROR(not_kept);
  return std::nullopt;
}

absl::Status SmallCollectiveClient::CheckAwaited(const std::vector<int>& ranks) const {
  for (const int rank : ranks) {
    const v1::Member& member = job_->members(rank);
    const bool returns = Recovers(*job_) && member.state() != v1::MEMBER_STATE_FINISHED;
    if (!HasEnded(member) || returns) continue;
    return Aborted(member.reason(), ", and so takes no part in a collective. Look at its output.");
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
