#include "worker/step/start.h"

#include "common/base/limits.h"
#include "worker/state/claims.h"

namespace shardkeep {
namespace {

absl::Status ConfirmTurn(DataPlane& plane, std::string turn) {
  return plane.AgreeInPart(Claiming("what to initialise next", std::move(turn),
                                    "Initialise the model alike on every rank."));
}

absl::Status Seed(DataPlane& plane, const TrainerEndpoint& trainer, const v1::Seed& seed) {
  const Plan& plan = plane.plan();
  SK_RETURN_IF_ERROR(CheckIndex("a tensor", seed.tensor(), plan.tensors()));
  const Placement& placement = plan.placement(seed.tensor());
  SK_RETURN_IF_ERROR(CheckRange("a tensor's bucket", seed.bucket(), placement.first_bucket,
                                placement.end_bucket - 1));
  SK_RETURN_IF_ERROR(trainer.AwaitFence(Plan::GradientFence(seed.bucket(), 0)));
  const std::string turn = absl::StrCat(seed.masters() ? "the masters of " : "", "tensor ",
                                        seed.tensor(), " in bucket ", seed.bucket());
  plane.fetcher().Pause();
  SK_RETURN_IF_ERROR(ConfirmTurn(plane, turn));  // Nobody reads the old values any more.

  const Bucket& bucket = plan.buckets()[seed.bucket()];
  const Piece& piece = bucket.PieceOf(seed.tensor());
  const int64_t width = SizeOf(seed.masters() ? DType::kFloat32 : bucket.dtype);
  const auto slot = plane.store().ArenaBytes(plan.slot_offset(0), bucket.elements * width);
  plane.gatherer().Scatter(slot, slot.subspan(piece.offset * width, piece.count * width));
  SK_RETURN_IF_ERROR(plane.gatherer().Drain());
  for (const ShardStore::OwnedPiece* own : plane.store().tensor(seed.tensor()).pieces) {
    if (own->bucket != seed.bucket()) continue;
    v1::Range range;
    range.set_array(seed.masters() ? v1::Range::ARRAY_MASTERS : v1::Range::ARRAY_WEIGHTS);
    range.set_bucket(own->bucket);
    range.set_offset(own->offset);
    range.set_count(own->count);
    const int64_t at = plane.store().member() * bucket.slice_elements + own->offset;
    SK_RETURN_IF_ERROR(plane.shard().reader().CopyIn(range, &slot[at * width]));
  }
  return ConfirmTurn(plane, turn);
}

}  // namespace

absl::Status StartModel(DataPlane& plane, ExitBarrier& exit_barrier,
                        const TrainerEndpoint& trainer) {
  const Plan& plan = plane.plan();
  SyncHeader first_sync(plan);  // After this, every member is ready to receive votes.
  SK_RETURN_IF_ERROR(plane.reducer().Share(first_sync));
  while (true) {
    SK_ASSIGN_OR_RETURN(const auto request, trainer.Receive());
    if (request.has_start()) {
      SK_RETURN_IF_ERROR(
          CheckRange("the number of steps", request.start().steps(), 0, kMaxElements));
      plane.store().progress().steps = request.start().steps();
      break;
    }
    if (!request.has_seed()) return Invalid("a model must be started before it is used.");
    SK_RETURN_IF_ERROR(Seed(plane, trainer, request.seed()));
    trainer.SendDone();
  }
  SK_RETURN_IF_ERROR(trainer.AwaitFence(Plan::kStepFence));
  SK_RETURN_IF_ERROR(ConfirmTurn(plane, "nothing more"));
  for (int bucket = 0; bucket < plan.bucket_count(); ++bucket) {
    if (!plan.buckets()[bucket].sharded) plane.gatherer().AdoptFirstMember(bucket);
  }
  SK_RETURN_IF_ERROR(plane.AwaitCollectives());
  SK_RETURN_IF_ERROR(exit_barrier.Settle());
  trainer.SendDone();
  return absl::OkStatus();
}

}  // namespace shardkeep
