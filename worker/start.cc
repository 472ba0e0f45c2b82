#include "worker/start.h"

#include "common/limits.h"

namespace shardkeep {
namespace {

absl::Status ConfirmTurn(const StepContext& context, std::string turn) {
  return context
      .Agree(Claiming("what to initialise next", std::move(turn),
                      "Initialise the model alike on every rank."))
      .status();
}

absl::Status Seed(const StepContext& context, const v1::Seed& seed) {
  const Plan& plan = context.store.plan();
  SK_RETURN_IF_ERROR(CheckIndex("a tensor", seed.tensor(), plan.tensors()));
  const Placement& placement = plan.placement(seed.tensor());
  SK_RETURN_IF_ERROR(CheckRange("a tensor's bucket", seed.bucket(), placement.first_bucket,
                                placement.end_bucket - 1));
  SK_RETURN_IF_ERROR(context.AwaitTrainer(Plan::GradientFence(seed.bucket(), 0)));
  const std::string turn = absl::StrCat(seed.masters() ? "the masters of " : "", "tensor ",
                                        seed.tensor(), " in bucket ", seed.bucket());
  context.generation.fetcher().Pause();
  SK_RETURN_IF_ERROR(ConfirmTurn(context, turn));  // Nobody reads the old values any more.

  const Bucket& bucket = plan.buckets()[seed.bucket()];
  const Piece& piece = bucket.PieceOf(seed.tensor());
  const int64_t width = SizeOf(seed.masters() ? DType::kFloat32 : bucket.dtype);
  const auto slot = context.store.ArenaBytes(plan.slot_offset(0), bucket.elements * width);
  context.generation.gatherer().Scatter(slot,
                                        slot.subspan(piece.offset * width, piece.count * width));
  SK_RETURN_IF_ERROR(context.generation.gatherer().Drain());
  for (const ShardStore::OwnedPiece* own : context.store.tensor(seed.tensor()).pieces) {
    if (own->bucket != seed.bucket()) continue;
    v1::Range range;
    range.set_array(seed.masters() ? v1::Range::ARRAY_MASTERS : v1::Range::ARRAY_WEIGHTS);
    range.set_bucket(own->bucket);
    range.set_offset(own->offset);
    range.set_count(own->count);
    const int64_t at = context.store.member() * bucket.slice_elements + own->offset;
    SK_RETURN_IF_ERROR(context.generation.gate().CopyIn(range, &slot[at * width]));
  }
  return ConfirmTurn(context, turn);
}

}  // namespace

absl::Status StartModel(const StepContext& context) {
  const Plan& plan = context.store.plan();
  Agenda roll_call(plan);  // After it every member takes votes.
  SK_RETURN_IF_ERROR(context.generation.reducer().Share(roll_call));
  while (true) {
    SK_ASSIGN_OR_RETURN(const auto request, context.term.requests.Pop(absl::InfiniteDuration()));
    if (request.has_start()) break;
    if (!request.has_seed()) return Invalid("a model must be started before it is used.");
    SK_RETURN_IF_ERROR(Seed(context, request.seed()));
    context.ReplyDone();
  }
  SK_RETURN_IF_ERROR(context.AwaitTrainer(Plan::kStepFence));
  SK_RETURN_IF_ERROR(ConfirmTurn(context, "nothing more"));
  for (int bucket = 0; bucket < plan.bucket_count(); ++bucket) {
    if (!plan.buckets()[bucket].sharded) context.generation.gatherer().AdoptFirstMember(bucket);
  }
  SK_RETURN_IF_ERROR(context.on_gpu() ? context.Confirm() : context.generation.gatherer().Drain());
  SK_RETURN_IF_ERROR(context.term.attendance.Settle());
  context.ReplyDone();
  return absl::OkStatus();
}

}  // namespace shardkeep
