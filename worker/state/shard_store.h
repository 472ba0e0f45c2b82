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

// The memory of one member's slices: weights, gradients and optimizer state. Its owner's store also
// has the arena, and its twin's is a copy. It holds no connection and no stream. Not thread-safe.
//
// A slice's buffers are allocated when first needed, so frozen tensors need none. For a model on a
// GPU, all of a twin's buffers are in the host's pinned memory.
class ShardStore {
 public:
  enum class Role { kOwner, kTwin };

  // The part of a tensor that lies in one of this member's slices.
  struct OwnedPiece : Piece {
    int bucket;
    int index;  // Its index among all of this member's pieces.
  };

  struct Slice {
    std::vector<OwnedPiece> pieces;
    std::unique_ptr<Buffer> weights;  // Null if the arena has the only weights.
    std::unique_ptr<Buffer> gradient;
    std::unique_ptr<Buffer> staged;  // Results from the trainers that wait for a kept model's vote.
    std::unique_ptr<Buffer> master;
    std::array<std::unique_ptr<Buffer>, kMaxMoments> moments;
  };

  // What the optimizer has done to a tensor.
  struct Past {
    static Past From(const v1::History& wire) {
      return {wire.optimizer(), {wire.updates(), wire.moments()}};
    }

    std::string optimizer;  // Empty before its first update.
    History history;
  };

  // Every member has this record for every tensor, even if it owns no piece of it.
  struct Tensor {
    // Returns the history that the next update starts from.
    const Past& next() const { return written ? *written : past; }

    std::vector<OwnedPiece*> pieces;
    std::vector<double> scales;  // One for each of its buckets. See ShardStore::scale.
    bool has_gradient = false;   // Whether this member's trainer has given it one.
    Digest edits;                // A digest of the scaling, clamping and clearing of its gradient.
    Past past;
    std::optional<Past> written;  // Set by a write that is being voted on.
  };

  // What a commit stores in addition to the tensors.
  struct Progress {
    int64_t steps = 0;
    bool exact = true;      // The commit has ended an iteration, and so was not early.
    bool borrowed = false;  // The tracked state was copied from another member.
    TrackedState tracked;
  };

  // Whether an existing arena is large enough for this plan.
  static bool Fits(const Plan& plan, const SharedArena& arena);

  // Fails before it allocates anything if memory is short, and says how much. An owner reuses
  // `arena` if it fits, and leaves its bytes as they are.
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
  // Returns the slices of the sharded buckets, or null. Other workers of the host map them.
  const Buffer* shards() const { return shards_.get(); }
  // Whether the whole store is in the host's memory, though the model is on a GPU.
  bool on_host() const { return on_host_; }
  // Returns the arena's weights of a bucket that is not sharded.
  std::span<std::byte> BucketWeights(int bucket) const;
  // These return this member's slice of a bucket: the authoritative weights, and their place in the
  // arena. The two may be the same. A sharded bucket has no place in the arena.
  std::byte* SliceWeights(int bucket) const;
  std::byte* ArenaWeights(int bucket) const;
  // Whether the trainer can write this bucket's weights in the arena.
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

  // Room for a copy of one array.
  struct Spare {
    std::unique_ptr<Buffer> buffer;
    Place place;
  };
  // Allocates a restore point's copies: on a GPU that has plenty of room, and otherwise on the
  // host.
  absl::StatusOr<std::vector<Spare>> AllocateSpares(std::span<const Place> originals);

  Slice& slice(int bucket) { return slices_[bucket]; }
  Tensor& tensor(int index) { return tensors_[index]; }
  // The sum of the members' gradients is what the owners store, times this. Scaling thus costs no
  // pass over memory, and zero marks what is stored as meaningless. Members scale at different
  // times, so one that reads another's gradients applies its own factor.
  double& scale(int tensor, int bucket) {
    return tensors_[tensor].scales[bucket - plan_.placement(tensor).first_bucket];
  }
  double& scale(const OwnedPiece& piece) { return scale(piece.tensor, piece.bucket); }
  int piece_count() const { return piece_count_; }
  Progress& progress() { return progress_; }
  // Returns every tensor's `past`, in the form in which it is sent.
  v1::Values Histories() const;

  // Gives the slices their own weights, which a dying trainer cannot corrupt. They start as zeros.
  absl::Status AllocatePrivateWeights();
  void FreePrivateWeights();
  void ForgetGradients();
  // Moves an owner's state from the GPU to the host, to make room for the shard that replaces it.
  // It can then only be read.
  absl::Status Evacuate();

  absl::Status EnsureGradient(int bucket);
  absl::Status EnsureStaged(int bucket);
  // `moments` gives, by bucket, how many the next update needs there.
  absl::Status EnsureOptimizerState(const std::vector<int>& moments);
  // Counts a bucket's own gradient buffer in the memory metrics, once it has been used.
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
  const int64_t memory_limit_;  // Zero means that only the device limits it.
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
