#include "worker/step/reshard_channel.h"

#include "common/base/limits.h"
#include "common/sharding/wire.h"
#include "worker/state/claims.h"

namespace shardkeep {
namespace {

absl::StatusOr<std::vector<Transfer>> TransfersOf(const v1::Exchange& exchange,
                                                  const ShardStore& store) {
  const auto bytes = [&](int64_t offset, int64_t size) -> absl::StatusOr<std::span<std::byte>> {
    const int64_t room = store.plan().weights_bytes();
    SK_RETURN_IF_ERROR(CheckRange("an offset in a reshard channel", offset, 0, room));
    SK_RETURN_IF_ERROR(CheckRange("a length in a reshard channel", size, 0, room - offset));
    return store.ArenaBytes(offset, size);
  };
  std::vector<Transfer> transfers;
  for (const v1::Exchange::Leg& leg : exchange.legs()) {
    const int least = transfers.empty() ? 0 : transfers.back().member + 1;
    SK_RETURN_IF_ERROR(
        CheckRange("a leg's member", leg.member(), least, store.plan().members() - 1));
    if (leg.member() == store.member()) return Invalid("a member cannot send to itself.");
    Transfer& transfer = transfers.emplace_back(Transfer{leg.member(), {}, {}});
    SK_ASSIGN_OR_RETURN(transfer.outgoing, bytes(leg.outgoing_offset(), leg.outgoing_bytes()));
    SK_ASSIGN_OR_RETURN(transfer.incoming, bytes(leg.incoming_offset(), leg.incoming_bytes()));
  }
  return transfers;
}

// Returns why the members cannot go ahead, or nothing.
absl::StatusOr<std::string> Compare(DataPlane& plane, const v1::Exchange& exchange) {
  if (exchange.description().empty()) return "";
  v1::Ballot ballot =
      Claiming("what to reshard", exchange.description(),
               "Make the same calls, in the same order, on all ranks of both meshes.");
  if (!exchange.objection().empty()) {
    *ballot.mutable_objection() =
        ToProto(Invalid("rank ", plane.group().own_rank(), ": ", exchange.objection()));
  }
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, plane.VoteAmongAll(std::move(ballot)));
  return decision.refusal().message();
}

absl::Status Swap(DataPlane& plane, const StageTimer& timer, std::vector<Transfer> transfers) {
  Lane& lane = plane.first_lane();
  int64_t bytes = 0;
  for (const Transfer& transfer : transfers) bytes += std::ssize(transfer.incoming);
  timer.Time(kReshard, *lane.stream, bytes,
             [&] { lane.communicator->Exchange(std::move(transfers), *lane.stream); });
  return plane.AwaitCollectives();
}

}  // namespace

absl::Status RunReshardChannel(DataPlane& plane, ExitBarrier& exit_barrier,
                               const TrainerEndpoint& trainer, const StageTimer& timer) {
  SyncHeader first_sync(plane.plan());  // After this, every member is ready to receive votes.
  SK_RETURN_IF_ERROR(plane.reducer().Share(first_sync));
  SK_RETURN_IF_ERROR(exit_barrier.Settle());
  while (true) {
    SK_ASSIGN_OR_RETURN(const auto request, trainer.Receive());
    if (!request.has_exchange()) return Invalid("a reshard channel can only exchange.");
    SK_ASSIGN_OR_RETURN(auto transfers, TransfersOf(request.exchange(), plane.store()));
    SK_RETURN_IF_ERROR(exit_barrier.Begin());
    v1::WorkerMessage message;
    std::string& refusal = *message.mutable_exchanged()->mutable_refusal();
    SK_ASSIGN_OR_RETURN(refusal, Compare(plane, request.exchange()));
    if (refusal.empty()) SK_RETURN_IF_ERROR(Swap(plane, timer, std::move(transfers)));
    SK_RETURN_IF_ERROR(exit_barrier.Settle());
    trainer.Send(std::move(message));
  }
}

}  // namespace shardkeep
