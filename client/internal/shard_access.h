#pragma once

#include "client/internal/fetch_scheduler.h"
#include "client/internal/model_channel.h"

namespace shardkeep {

// Reads and writes whole tensors whose elements are spread over the members: sharded weights, and
// optimizer state. Model describes the calls, and checks their arguments. Not thread-safe.
class ShardAccess {
 public:
  ShardAccess(const Plan& plan, int member, ModelChannel& channel, TrainerArena& arena)
      : plan_(plan), member_(member), channel_(channel), arena_(arena), fetches_(plan, channel) {}

  FetchScheduler& fetches() { return fetches_; }

  absl::Status ReadWeights(int tensor, std::byte* target, Purpose purpose);
  absl::StatusOr<std::vector<const std::byte*>> LendWeights(std::span<const int> tensors,
                                                            Purpose purpose);
  absl::Status WriteWeights(int tensor, const std::byte* values);
  // Gives the owners the first member's values, before the model has started.
  absl::Status Seed(int tensor, const std::byte* values, bool masters);

  absl::StatusOr<std::vector<TensorHistory>> Histories();
  // These three use the host's memory. Read starts at the element `offset`, and leaves what lies
  // beyond the tensor's end as it is. Fill asks `source` for each run that this member owns.
  absl::Status Read(int tensor, v1::Range::Array array, int64_t offset,
                    std::span<std::byte> target);
  using Source = std::function<absl::Status(int64_t offset, std::span<std::byte> values)>;
  absl::Status Fill(int tensor, v1::Range::Array array, const Source& source);
  absl::Status Write(int tensor, v1::Range::Array array, std::span<const std::byte> values);
  void ResetState(int tensor, const TensorHistory& history, bool on_all_members);

 private:
  // A run of a tensor's elements that has one owner, and fits into one message.
  struct Run {
    int member;
    int64_t tensor_offset;
    v1::Range range;
  };
  std::vector<Run> RunsOf(int tensor, v1::Range::Array array) const;
  int64_t WidthOf(int tensor, v1::Range::Array array) const;

  const Plan& plan_;
  const int member_;
  ModelChannel& channel_;
  TrainerArena& arena_;
  FetchScheduler fetches_;
};

}  // namespace shardkeep
