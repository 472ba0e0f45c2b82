#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/feed/model_finder.h"
#include "common/net/peer_client.h"

namespace shardkeep {

// A subscriber's calls to the members of one model. They fail with ABORTED if a member is gone or
// has dropped the subscriber. Not thread-safe.
class Owners {
 public:
  // Names one run in one member's layout.
  struct RunId {
    int member;
    int run;
  };

  Owners(const ModelFinder& finder, uint64_t reader, FoundModel model,
         std::atomic<int64_t>& bytes_received);

  const FoundModel& model() const { return model_; }
  // Returns whether all members now hold the same version for this subscriber.
  absl::StatusOr<bool> Pin(int64_t min_steps);
  // Each member's last answer to Pin. A layout that was not sent again is filled in.
  const std::vector<v1::PinResponse>& pins() const { return pins_; }
  absl::StatusOr<std::vector<v1::Patch>> Pull(std::span<const RunId> runs,
                                              std::optional<uint64_t> base);
  void Unpin(bool keeps, bool leaves);

 private:
  absl::Status PinAt(int member, v1::PinRequest request);
  // Calls the members side by side.
  absl::Status ForEach(absl::FunctionRef<absl::Status(int member)> call);
  template <typename Request>
  auto Call(int member, Request& request, absl::Duration timeout);

  const std::string job_;
  const uint64_t reader_;
  const FoundModel model_;
  std::atomic<int64_t>& bytes_received_;
  PeerClient peers_;
  std::vector<v1::PinResponse> pins_;
};

}  // namespace shardkeep
