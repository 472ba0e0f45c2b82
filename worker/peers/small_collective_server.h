#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

// Collects the values of small all-gathers, on the worker of their first member. On every worker it
// also logs results that a restarted trainer will ask for again. Thread-safe.
class SmallCollectiveServer {
 public:
  // Serves Peer.AllGather. A caller that gets no values must call again, or its value expires.
  absl::StatusOr<v1::AllGatherResponse> Take(const v1::AllGatherRequest& request);
  // Whether some member has yet to fetch a result.
  bool AnyUnfetched();

  // Does nothing once the log is full.
  void Log(const std::string& key, const v1::AllGatherResponse& result);
  std::optional<v1::AllGatherResponse> Logged(const std::string& key);
  void ClearLog();

 private:
  struct Part {
    std::string value;
    int64_t heard_ns;
  };
  struct AllGather {
    std::map<int, Part> parts;
    std::set<int> unfetched;  // Once it is complete, the members that lack the result.
    int64_t heard_ns = 0;
  };

  absl::Mutex mutex_;
  std::map<std::pair<std::string, int>, std::shared_ptr<AllGather>> collectives_
      ABSL_GUARDED_BY(mutex_);
  std::map<std::string, v1::AllGatherResponse> log_ ABSL_GUARDED_BY(mutex_);
  size_t log_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace shardkeep
