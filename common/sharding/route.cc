#include "common/sharding/route.h"

#include <algorithm>
#include <deque>

#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

using Run = RouteLayout::Run;

// The count is not positive if the owner has none of the piece.
Run RunOf(const Plan& plan, const v1::Leg& leg) {
  const Bucket& bucket = plan.buckets()[leg.bucket()];
  const Piece& whole = bucket.PieceOf(leg.tensor());
  const int64_t start = leg.owner() * bucket.slice_elements;
  const int64_t begin = std::max(whole.offset, start);
  const int64_t end = std::min(whole.offset + whole.count, start + bucket.slice_elements);
  return {leg,
          {leg.tensor(), whole.tensor_offset + begin - whole.offset, begin - start, end - begin},
          SizeOf(leg.array() == v1::Leg::ARRAY_WEIGHTS ? bucket.dtype : DType::kFloat32),
          0};
}

int64_t RoomFor(const Run& run) {
  const int64_t units = (run.piece.count + Plan::kAlignment - 1) / Plan::kAlignment;
  return units * Plan::kAlignment * run.width;
}

absl::Status Check(const Plan& plan, const v1::Leg& leg) {
  SK_RETURN_IF_ERROR(CheckRange("a leg's array", leg.array(), 0, v1::Leg::Array_MAX));
  SK_RETURN_IF_ERROR(CheckIndex("a leg's trainer", leg.trainer(), plan.members()));
  SK_RETURN_IF_ERROR(CheckIndex("a leg's owner", leg.owner(), plan.members()));
  SK_RETURN_IF_ERROR(CheckIndex("a leg's tensor", leg.tensor(), plan.tensors()));
  const Placement& placement = plan.placement(leg.tensor());
  SK_RETURN_IF_ERROR(
      CheckRange("a leg's bucket", leg.bucket(), placement.first_bucket, placement.end_bucket - 1));
  const DType dtype = plan.buckets()[leg.bucket()].dtype;
  const bool exists = leg.array() == v1::Leg::ARRAY_WEIGHTS   ? dtype != DType::kByte
                      : leg.array() == v1::Leg::ARRAY_MASTERS ? IsHalf(dtype)
                                                              : IsFloat(dtype);
  if (exists && RunOf(plan, leg).piece.count > 0) return absl::OkStatus();
  return Invalid("member ", leg.owner(), " has no such values of tensor ", leg.tensor(), ".");
}

absl::Status Place(const Plan& plan, int64_t start, std::vector<Run>& runs) {
  int64_t end = start;
  for (Run& run : runs) run.offset = std::exchange(end, end + RoomFor(run));
  return CheckRange("the bytes of a round", end - start, 0, plan.route_bytes());
}

}  // namespace

std::vector<v1::Leg> LegsOf(const Plan& plan, v1::Leg::Array array, int tensor, int bucket,
                            int trainer) {
  const int64_t slice = plan.buckets()[bucket].slice_elements;
  const Piece& piece = plan.buckets()[bucket].PieceOf(tensor);
  std::vector<v1::Leg> legs;
  for (int64_t owner = piece.offset / slice; owner * slice < piece.offset + piece.count; ++owner) {
    v1::Leg& leg = legs.emplace_back();
    leg.set_array(array);
    leg.set_trainer(trainer);
    leg.set_owner(static_cast<int>(owner));
    leg.set_tensor(tensor);
    leg.set_bucket(bucket);
  }
  return legs;
}

std::vector<std::vector<v1::Leg>> PackIntoRounds(const Plan& plan, int self,
                                                 std::span<const v1::Leg> legs) {
  std::vector<std::deque<const v1::Leg*>> waiting(plan.members());
  for (const v1::Leg& leg : legs) waiting[leg.trainer()].push_back(&leg);
  std::vector<std::vector<v1::Leg>> rounds;
  for (size_t left = legs.size(); left > 0 || rounds.empty();) {
    std::vector<v1::Leg>& round = rounds.emplace_back();
    std::vector<int64_t> owners_room(plan.members(), plan.route_bytes());
    for (int turn = 0; turn < plan.members(); ++turn) {
      // The trainers take turns at being first to the owners' buffers.
      auto& queue = waiting[(turn + rounds.size()) % waiting.size()];
      for (int64_t room = plan.route_bytes(); !queue.empty(); queue.pop_front(), --left) {
        const v1::Leg& leg = *queue.front();
        const int64_t bytes = RoomFor(RunOf(plan, leg));
        const int64_t sent = leg.owner() == leg.trainer() ? 0 : bytes;
        if (bytes > room || sent > owners_room[leg.owner()]) break;
        room -= bytes;
        owners_room[leg.owner()] -= sent;
        if (leg.trainer() == self || leg.owner() == self) round.push_back(leg);
      }
    }
  }
  return rounds;
}

absl::StatusOr<RouteLayout> RouteLayout::Make(const Plan& plan, int self,
                                              std::span<const v1::Leg> legs) {
  RouteLayout layout;
  for (const v1::Leg& leg : legs) {
    SK_RETURN_IF_ERROR(Check(plan, leg));
    if (leg.trainer() == self) {
      layout.as_trainer.push_back(RunOf(plan, leg));
    } else if (leg.owner() == self) {
      layout.as_owner.push_back(RunOf(plan, leg));
    }
  }
  std::ranges::stable_sort(layout.as_trainer, {}, [](const Run& run) { return run.leg.owner(); });
  std::ranges::stable_sort(layout.as_owner, {}, [](const Run& run) { return run.leg.trainer(); });
  SK_RETURN_IF_ERROR(Place(plan, plan.trainer_route_offset(), layout.as_trainer));
  SK_RETURN_IF_ERROR(Place(plan, plan.owner_route_offset(), layout.as_owner));
  return layout;
}

}  // namespace shardkeep
