#include "worker/peers/small_collective_server.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/clock.h"
#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kWait = absl::Milliseconds(200);
constexpr absl::Duration kExpiry = absl::Seconds(3);
constexpr absl::Duration kResultExpiry = absl::Minutes(10);
constexpr size_t kMostCollectives = 1024;
constexpr const char* kScriptKeyPrefix = "script/";

bool Older(int64_t heard_ns, absl::Duration age) {
  return absl::Nanoseconds(NowNs() - heard_ns) > age;
}

}  // namespace

absl::StatusOr<v1::AllGatherResponse> SmallCollectiveServer::Take(
    const v1::AllGatherRequest& request) {
  if (request.members() == 0) {
    uint64_t number = 0;
    const bool valid =
        absl::SimpleAtoi(absl::StripPrefix(request.key(), kScriptKeyPrefix), &number);
    return valid ? Logged(number) : v1::AllGatherResponse();
  }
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

std::string SmallCollectiveServer::KeyInScript(uint64_t number) {
  return absl::StrCat(kScriptKeyPrefix, number);
}

void SmallCollectiveServer::Log(uint64_t number, const v1::AllGatherResponse& result) {
  log_.Add(number, result.SerializeAsString());
}

absl::StatusOr<v1::AllGatherResponse> SmallCollectiveServer::Logged(uint64_t number) {
  SK_ASSIGN_OR_RETURN(const std::optional<std::string> logged, log_.Find(number));
  v1::AllGatherResponse result;
  if (logged && !result.ParseFromString(*logged)) {
    return absl::InternalError("the logged result of a collective is garbled.");
  }
  return result;
}

}  // namespace shardkeep
