// How whole tensors travel between the owners of their slices and single trainers.
#pragma once

#include <span>
#include <vector>

#include "common/sharding/plan.h"
#include "shardkeep/v1/worker.pb.h"

namespace shardkeep {

// Returns the legs that carry a tensor's piece in `bucket` to or from a trainer.
std::vector<v1::Leg> LegsOf(const Plan& plan, v1::Leg::Array array, int tensor, int bucket,
                            int trainer);

// Divides all members' legs into rounds that fit the buffers, and returns of each round those that
// begin or end at `self`. Every member gets the same number of rounds, and at least one.
std::vector<std::vector<v1::Leg>> PackIntoRounds(const Plan& plan, int self,
                                                 std::span<const v1::Leg> legs);

// Where one round's legs lie in a member's two buffers. All that it exchanges with one peer is
// contiguous, and in the same order at both ends.
struct RouteLayout {
  struct Run {
    v1::Leg leg;
    Piece piece;     // Its offset is into the owner's slice.
    int64_t width;   // The bytes of an element.
    int64_t offset;  // In the arena.

    int64_t bytes() const { return piece.count * width; }
  };

  // Leaves out the legs that do not touch `self`. Fails if one is not valid, or they do not fit.
  static absl::StatusOr<RouteLayout> Make(const Plan& plan, int self,
                                          std::span<const v1::Leg> legs);

  std::vector<Run> as_trainer;  // Sorted by owner.
  std::vector<Run> as_owner;    // Sorted by trainer. This member's own legs are not repeated here.
};

}  // namespace shardkeep
