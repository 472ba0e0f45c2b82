#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/base/mapping.h"
#include "shardkeep/v1/feed.pb.h"
#include "worker/peers/model_members.h"
#include "worker/state/shard.h"

namespace shardkeep {

// A copy, in the host's memory, of what one member holds of one commit's weights and buffers.
class Publication {
 public:
  struct Source {
    std::shared_ptr<Shard> shard;
    std::shared_ptr<const ModelMembers> members;
    ShardVersion version;
    int64_t steps;
    std::optional<TrackedState> tracked;  // Unset unless it is committed with every step.
  };
  // One bit for each unit. Every run begins a new word.
  using Bitmap = std::vector<uint64_t>;

  // Nothing is copied yet. `memory` may come from an earlier publication.
  Publication(Source source, std::unique_ptr<Mapping> memory)
      : version(source.version),
        steps(source.steps),
        members(source.members->division().size()),
        has_buffers(source.tracked.has_value()),
        source_(std::move(source)),
        memory_(std::move(memory)) {}

  // Call one of these two before the shard changes. They are thread-safe, and several threads that
  // copy share the work.
  absl::Status CopyWeights();
  void Abandon();

  // Copies all that is left. The other methods may then be called, from any thread.
  absl::Status Complete();

  const v1::FeedLayout& layout() const { return layout_; }
  uint64_t layout_digest() const { return layout_digest_; }
  int64_t bytes() const { return std::ssize(memory_->bytes()) + std::ssize(tracked_); }
  // `earlier` must have the same layout.
  Bitmap ChangesSince(const Publication& earlier) const;
  // Without `changed`, the patch has the whole run. An empty bitmap means that nothing has changed.
  v1::Patch PatchFor(int run, const Bitmap* changed) const;
  std::unique_ptr<Mapping> TakeMemory() { return std::move(memory_); }

  const ShardVersion version;
  const int64_t steps;
  const int members;
  const bool has_buffers;

 private:
  absl::Status CopyNextRun() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status LayOutWeights() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddBuffers();
  void AddRun(int tensor, int64_t offset, std::span<std::byte> values);
  int UnitOf(int run) const { return layout_.tensors(layout_.runs(run).tensor()).unit(); }

  absl::Mutex mutex_;
  Source source_;  // Its shard is null once the copying has ended.
  std::atomic<bool> abandoned_ = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::vector<v1::Range>> ranges_ ABSL_GUARDED_BY(mutex_);  // By run.
  size_t copied_ ABSL_GUARDED_BY(mutex_) = 0;

  std::unique_ptr<Mapping> memory_;
  std::string tracked_;
  v1::FeedLayout layout_;
  uint64_t layout_digest_ = 0;
  std::vector<std::span<std::byte>> values_;  // By run.
  std::vector<int64_t> first_words_ = {0};  // Where each run's bits begin, and the last one's end.
};

}  // namespace shardkeep
