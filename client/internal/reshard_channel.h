#pragma once

#include <memory>
#include <span>
#include <vector>

#include "client/internal/model_channel.h"

namespace shardkeep {

// The trainer's end of a conduit: a lane of bytes to and from each other member of a group, which
// their workers swap. Members are known by their place in the group. Not thread-safe.
class ReshardChannel {
 public:
  // Waits until all of `group` have opened one too.
  static absl::StatusOr<std::unique_ptr<ReshardChannel>> Open(
      std::shared_ptr<Connection> connection, const std::vector<int>& group);

  int64_t lane_bytes() const { return lane_bytes_; }
  // In the device's memory.
  std::byte* outgoing(int member) const { return base() + OffsetOf(member); }
  std::byte* incoming(int member) const { return outgoing(member) + lane_bytes_; }

  // On all members, once their lanes are filled: swaps so many bytes with each. A `description` and
  // an `objection` are as in Exchange, and a refusal is INVALID_ARGUMENT.
  absl::Status Swap(std::span<const int64_t> outgoing, std::span<const int64_t> incoming,
                    const std::string& description, const std::string& objection);
  bool broken() const { return !channel_.failure().ok(); }

 private:
  ReshardChannel(std::shared_ptr<Connection> connection, Plan plan, int self, int64_t lane_bytes)
      : plan_(std::move(plan)),
        self_(self),
        lane_bytes_(lane_bytes),
        channel_(std::move(connection), plan_) {}

  std::byte* base() const { return arena_->bytes().data(); }
  int64_t OffsetOf(int member) const {
    return 2 * lane_bytes_ * (member < self_ ? member : member - 1);
  }

  const Plan plan_;
  const int self_;
  const int64_t lane_bytes_;
  ModelChannel channel_;
  std::shared_ptr<TrainerArena> arena_;
};

}  // namespace shardkeep
