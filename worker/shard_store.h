#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/digest.h"
#include "common/plan.h"
#include "shardkeep/v1/model.pb.h"
#include "worker/device/cpu_device.h"
#include "worker/options.h"
#include "worker/telemetry.h"

namespace shardkeep {

// The arena, and the state of the slices that one member owns. It holds no connection and no
// stream, so it is the one part of a model that can outlive a fault. Not thread-safe.
//
// A slice's buffers are allocated when first needed, so frozen tensors cost none.
class ShardStore {
 public:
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
    std::unique_ptr<Buffer> gradient;
    std::unique_ptr<Buffer> master;
    std::array<std::unique_ptr<Buffer>, kMaxMoments> moments;
  };

  // Kept by every member for every tensor, owned or not.
  struct Tensor {
    std::vector<OwnedPiece*> pieces;
    bool has_gradient = false;  // From this member's trainer.
    Digest edits;               // Of those that its gradient has been through.
    std::string optimizer;      // Empty before its first update.
    History history;
  };

  // Refuses, with the bytes that it lacks, before it allocates anything.
  static absl::StatusOr<std::unique_ptr<ShardStore>> Create(Plan plan, int member,
                                                            const WorkerOptions& options,
                                                            Telemetry& telemetry);
  ~ShardStore();

  const Plan& plan() const { return plan_; }
  const Buffer& arena() const { return *shared_.buffer; }
  const SharedArena& shared() const { return shared_; }
  std::span<std::byte> ArenaBytes(int64_t offset, int64_t size) const {
    return arena().bytes().subspan(offset, size);
  }
  int member() const { return member_; }
  // Of a bucket that is not sharded.
  std::span<std::byte> BucketWeights(int bucket) const;
  std::byte* SliceWeights(int bucket) const;
  std::span<std::byte> FetchSlot(int slot, int bucket) const {
    return ArenaBytes(plan_.fetch_offset(slot), plan_.buckets()[bucket].weight_bytes());
  }

  // Where a range of this member's slices lies.
  struct Place {
    std::byte* data;  // Null if its array has not been allocated.
    size_t size;
    bool offloaded;
  };
  absl::StatusOr<Place> Locate(const v1::Range& range);
  absl::Status EnsureArray(const v1::Range& range);

  Slice& slice(int bucket) { return slices_[bucket]; }
  Tensor& tensor(int index) { return tensors_[index]; }
  int piece_count() const { return piece_count_; }

  absl::Status EnsureGradient(int bucket);
  // `moments` gives, by bucket, how many the next update needs there.
  absl::Status EnsureOptimizerState(const std::vector<int>& moments);
  // Counts a resident gradient buffer as held, once it has been used.
  void NoteResidentUse(int bucket);

 private:
  ShardStore(Plan plan, int member, Device& device, int64_t memory_limit, Telemetry& telemetry);

  absl::Status AllocateArena(bool exported);
  std::unique_ptr<Buffer>& ArrayOf(const v1::Range& range);
  Device& DeviceFor(MemoryKind kind);
  absl::Status CheckRoom(int64_t bytes, MemoryKind kind);
  absl::Status Ensure(std::unique_ptr<Buffer>& buffer, int bucket, MemoryKind kind);
  int64_t SliceBytes(int bucket) const;
  void Account(MemoryKind kind, int64_t bytes);

  const Plan plan_;
  const int member_;
  Device& device_;
  CpuDevice host_;
  const int64_t memory_limit_;  // Zero leaves it to the device.
  Telemetry& telemetry_;
  std::array<int64_t, kMemoryKinds> held_{};
  SharedArena shared_;
  std::vector<Slice> slices_;
  std::vector<Tensor> tensors_;
  std::vector<bool> resident_in_use_;
  int piece_count_ = 0;
};

}  // namespace shardkeep
