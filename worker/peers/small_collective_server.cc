#include "worker/peers/small_collective_server.h"

#include "common/base/clock.h"
#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kWait = absl::Milliseconds(200);
constexpr absl::Duration kExpiry = absl::Seconds(3);
constexpr absl::Duration kResultExpiry = absl::Minutes(10);
constexpr size_t kMostCollectives = 1024;
constexpr size_t kLogBytes = 64 << 20;
constexpr size_t kBytesOfAnEntry = 1024;

bool Older(int64_t heard_ns, absl::Duration age) {
  return absl::Nanoseconds(NowNs() - heard_ns) > age;
}

}  // namespace

absl::StatusOr<v1::AllGatherResponse> SmallCollectiveServer::Take(
    const v1::AllGatherRequest& request) {
  if (request.members() == 0) return Logged(request.key()).value_or(v1::AllGatherResponse());
  const int members = request.members();
  SK_RETURN_IF_ERROR(CheckRange("the number of members", members, 1, kMaxMembers));
  SK_RETURN_IF_ERROR(CheckIndex("the member", request.member(), members));
  SK_RETURN_IF_ERROR(CheckRange("the bytes of a rank's part in a collective",
                                std::ssize(request.value()), 0, kMaxCollectiveBytes / members));
  const absl::MutexLock lock(&mutex_);
  std::erase_if(collectives_, [](const auto& entry) {
    return Older(entry.second->heard_ns, entry.second->unfetched.empty() ? kExpiry : kResultExpiry);
  });
  if (collectives_.size() >= kMostCollectives)
    return Exhausted("too many collectives are under way.");
  const std::pair key(request.key(), members);
  std::shared_ptr<AllGather>& entry = collectives_[key];
  // The trainers of a later run may use the same key again.
  const bool stale = entry && !entry->unfetched.empty() &&
                     (!entry->unfetched.contains(request.member()) ||
                      entry->parts[request.member()].value != request.value());
  if (!entry || stale) entry = std::make_shared<AllGather>();
  const std::shared_ptr<AllGather> gather = entry;
  gather->heard_ns = NowNs();
  if (gather->unfetched.empty()) {
    gather->parts[request.member()] = {request.value(), NowNs()};
    std::erase_if(gather->parts,
                  [](const auto& part) { return Older(part.second.heard_ns, kExpiry); });
    for (int member = 0; member < members && std::ssize(gather->parts) == members; ++member) {
      gather->unfetched.insert(member);
    }
  }
  const auto complete = [&] { return !gather->unfetched.empty(); };
  v1::AllGatherResponse response;
  if (!mutex_.AwaitWithTimeout(absl::Condition(&complete), kWait)) {
    for (int member = 0; member < members; ++member) {
      if (!gather->parts.contains(member)) response.add_missing(member);
    }
    return response;
  }
  for (const auto& [member, part] : gather->parts) response.add_values(part.value);
  gather->unfetched.erase(request.member());
  const auto found = collectives_.find(key);
  if (gather->unfetched.empty() && found != collectives_.end() && found->second == gather) {
    collectives_.erase(found);
  }
  return response;
}

bool SmallCollectiveServer::AnyUnfetched() {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::any_of(collectives_, [](const auto& entry) {
    return !entry.second->unfetched.empty() && !Older(entry.second->heard_ns, kExpiry);
  });
}

void SmallCollectiveServer::Log(const std::string& key, const v1::AllGatherResponse& result) {
  const absl::MutexLock lock(&mutex_);
  log_bytes_ += kBytesOfAnEntry + result.ByteSizeLong();
  if (log_bytes_ <= kLogBytes) log_[key] = result;
}

std::optional<v1::AllGatherResponse> SmallCollectiveServer::Logged(const std::string& key) {
  const absl::MutexLock lock(&mutex_);
  const auto found = log_.find(key);
  return found == log_.end() ? std::nullopt : std::optional(found->second);
}

void SmallCollectiveServer::ClearLog() {
  const absl::MutexLock lock(&mutex_);
  log_.clear();
  log_bytes_ = 0;
}

}  // namespace shardkeep
