#pragma once

#include <map>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "shardkeep/v1/peer.pb.h"
#include "worker/peers/replay_log.h"

namespace shardkeep {

// Collects the values of small all-gathers, on the worker of their first member. On every worker it
// also logs results that a restarted trainer will ask for again. Thread-safe.
class SmallCollectiveServer {
 public:
  // Serves Peer.AllGather. A caller that gets no values must call again, or its value expires.
  absl::StatusOr<v1::AllGatherResponse> Take(const v1::AllGatherRequest& request);
  // Whether some member has yet to fetch a result.
  bool AnyUnfetched();

  // The key of a script's collective outside a step. Those are the ones that are logged.
  static std::string KeyInScript(uint64_t number);
  void Log(uint64_t number, const v1::AllGatherResponse& result);
  // Returns no values if that collective has not ended here. Fails if its result was not kept.
  absl::StatusOr<v1::AllGatherResponse> Logged(uint64_t number);
  void ClearLog() { log_.Clear(); }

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
  ReplayLog log_;
};

}  // namespace shardkeep
