#pragma once

#include <memory>
#include <span>
#include <vector>

#include "client/internal/model_channel.h"

namespace shardkeep {

// Swaps bytes with the other members of a group, through the workers. Its arena has an outgoing and
// an incoming buffer, called lanes, for each other member. Members are numbered by their place in
// the group. Not thread-safe.
class ReshardChannel {
 public:
  // Waits until all members of `group` have opened a channel too.
  static absl::StatusOr<std::unique_ptr<ReshardChannel>> Open(
      std::shared_ptr<Connection> connection, const std::vector<int>& group);

  int64_t lane_bytes() const { return lane_bytes_; }
  // The lanes are in the device's memory.
  std::byte* outgoing(int member) const { return base() + OffsetOf(member); }
  std::byte* incoming(int member) const { return outgoing(member) + lane_bytes_; }

  // Sends and receives the given number of bytes for each member. All members call it once they
  // have filled their lanes. See v1::Exchange for the last two arguments. A refusal is
  // INVALID_ARGUMENT.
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
