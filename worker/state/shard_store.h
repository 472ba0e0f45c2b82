#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/base/digest.h"
#include "common/sharding/plan.h"
#include "common/sharding/tracked_state.h"
#include "shardkeep/v1/worker.pb.h"
#include "worker/base/options.h"
#include "worker/base/telemetry.h"

namespace shardkeep {

// The state of one member's slices: with its owner, beside the arena, or with its twin. It holds
// no connection and no stream. Not thread-safe.
//
// A slice's buffers are allocated when first needed, so frozen tensors cost none. Beside a GPU, a
// twin's are all in the host's pinned memory.
class ShardStore {
 public:
  enum class Role { kOwner, kTwin };

  // The part of a tensor that lies in one of this member's slices.
  struct OwnedPiece : Piece {
    int bucket;
    int index;  // Among all of this member's pieces.
    // The sum of the members' gradients is what is stored, times this. Scaling thus costs no pass
    // over memory, and zero marks what is stored as meaningless.
    double scale = 0;
  };

  struct Slice {
    std::vector<OwnedPiece> pieces;
    std::unique_ptr<Buffer> weights;  // Unless the arena's are the only ones.
    std::unique_ptr<Buffer> gradient;
    std::unique_ptr<Buffer> master;
    std::array<std::unique_ptr<Buffer>, kMaxMoments> moments;
  };

  // What the optimizer has done to a tensor.
  struct Past {
    static Past From(const v1::History& wire) {
      return {wire.optimizer(), {wire.updates(), wire.moments()}};
    }
    v1::History ToWire() const;

    std::string optimizer;  // Empty before its first update.
    History history;
  };

  // Kept by every member for every tensor, owned or not.
  struct Tensor {
    // What the next update starts from.
    const Past& next() const { return written ? *written : past; }

    std::vector<OwnedPiece*> pieces;
    bool has_gradient = false;  // From this member's trainer.
    Digest edits;               // Of those that its gradient has been through.
    Past past;
    std::optional<Past> written;  // By a write that is being voted on.
  };

  // What a commit holds beside the tensors.
  struct Progress {
    int64_t steps = 0;
    bool exact = true;      // Every trainer's tracked state is that of the end of an iteration.
    bool borrowed = false;  // This one's is another member's.
    TrackedState tracked;
  };

  // Whether an arena can serve this plan too.
  static bool Fits(const Plan& plan, const SharedArena& arena);

  // Refuses, with the bytes that it lacks, before it allocates anything. An owner takes an `arena`
  // that fits in place of a new one, and leaves its bytes as they are.
  static absl::StatusOr<std::unique_ptr<ShardStore>> Create(Plan plan, int member, Role role,
                                                            const WorkerOptions& options,
                                                            Telemetry& telemetry,
                                                            const SharedArena& arena);
  ~ShardStore();

  const Plan& plan() const { return plan_; }
  const Buffer& arena() const { return *shared_.buffer; }
  const SharedArena& shared() const { return shared_; }
  std::span<std::byte> ArenaBytes(int64_t offset, int64_t size) const {
    return arena().bytes().subspan(offset, size);
  }
  int member() const { return member_; }
  // Its slices of the sharded buckets, which the other workers of the host map. Null if none is.
  const Buffer* shards() const { return shards_.get(); }
  // Whether the host holds all of it, though the model is on a GPU.
  bool on_host() const { return on_host_; }
  // Of a bucket that is not sharded.
  std::span<std::byte> BucketWeights(int bucket) const;
  // The weights that count, and their place in the arena, which may be the same. A sharded bucket
  // has none there.
  std::byte* SliceWeights(int bucket) const;
  std::byte* ArenaWeights(int bucket) const;
  // Whether the trainer can write the second.
  bool IsExposed(int bucket) const;
  std::span<std::byte> FetchSlot(int slot, int bucket) const {
    return ArenaBytes(plan_.fetch_offset(slot), plan_.buckets()[bucket].weight_bytes());
  }

  // Where a range of this member's slices lies.
  struct Place {
    std::byte* data;  // Null if its array has not been allocated.
    size_t size;
    bool offloaded;  // It is in the host's pinned memory.
  };
  absl::StatusOr<Place> Locate(const v1::Range& range);
  absl::Status EnsureArray(const v1::Range& range);

  Slice& slice(int bucket) { return slices_[bucket]; }
  Tensor& tensor(int index) { return tensors_[index]; }
  int piece_count() const { return piece_count_; }
  Progress& progress() { return progress_; }

  // Gives the slices weights of their own, which no trainer can tear. They start as zeros.
  absl::Status AllocatePrivateWeights();
  void FreePrivateWeights();
  void ForgetGradients();
  // Moves an owner's state from the GPU to the host, to make room for its successor. It can then
  // only be read.
  absl::Status Evacuate();

  absl::Status EnsureGradient(int bucket);
  // `moments` gives, by bucket, how many the next update needs there.
  absl::Status EnsureOptimizerState(const std::vector<int>& moments);
  // Counts a resident gradient buffer as held, once it has been used.
  void NoteResidentUse(int bucket);

 private:
  ShardStore(Plan plan, int member, Role role, Device& device, int64_t memory_limit,
             Telemetry& telemetry);

  absl::Status AllocateArena(bool exported, const SharedArena& earlier);
  absl::Status AllocateTwin();
  std::unique_ptr<Buffer>& ArrayOf(const v1::Range& range);
  bool IsOnHost(MemoryKind kind) const;
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes, MemoryKind kind);
  absl::Status CheckRoom(int64_t bytes, MemoryKind kind);
  absl::Status Ensure(std::unique_ptr<Buffer>& buffer, int bucket, MemoryKind kind);
  int64_t SliceBytes(int bucket) const;
  void Account(MemoryKind kind, int64_t bytes);

  const Plan plan_;
  const int member_;
  const Role role_;
  Device& device_;
  bool on_host_;
  const int64_t memory_limit_;  // Zero leaves it to the device.
  Telemetry& telemetry_;
  std::array<int64_t, kMemoryKinds> held_{};
  SharedArena shared_;
  std::unique_ptr<Buffer> shards_;
  std::vector<Slice> slices_;
  std::vector<Tensor> tensors_;
  std::vector<bool> resident_in_use_;
  int piece_count_ = 0;
  Progress progress_;
};

}  // namespace shardkeep
