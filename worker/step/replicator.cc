#include "worker/step/replicator.h"

#include "common/base/clock.h"
#include "common/base/limits.h"

namespace shardkeep {

Replicator::Replicator(ShardSet& shards, PeerGroup group, Lane& lane, std::span<std::byte> scratch,
                       StageTimer timer)
    : shards_(shards),
      group_(std::move(group)),
      lane_(lane),
      scratch_(scratch),
      fresh_(shards.own->store().plan().bucket_count()),
      timer_(timer) {}

void Replicator::WarmUp() {
  if (shards_.twin_shard && shards_.twin_shard->store().on_host())
    Swap(scratch_.first(1), scratch_.last(1));
}

absl::Status Replicator::AfterReduction(int bucket, bool last) {
  fresh_[bucket] = false;
  const bool now = last && shards_.twin_shard && shards_.twin_shard->store().on_host();
  return now ? SwapGradients(bucket) : absl::OkStatus();
}

absl::StatusOr<TrackedState> Replicator::Replicate(const std::vector<int>& buckets, bool changed,
                                                   const std::vector<int>& staged,
                                                   const TrackedState& tracked) {
  shards_.twin_shard->Drain();  // Its last update reads the gradients.
  if (changed) fresh_.assign(fresh_.size(), false);
  for (const int bucket : buckets) {
    if (!fresh_[bucket]) SK_RETURN_IF_ERROR(SwapGradients(bucket));
  }
  for (const int bucket : staged) SK_RETURN_IF_ERROR(SwapStaged(bucket));
  SK_RETURN_IF_ERROR(SendRest(tracked));
  SK_RETURN_IF_ERROR(TakeRest());
  lane_.stream->Drain();
  SK_RETURN_IF_ERROR(lane_.communicator->Poll());
  return twin_tracked_;
}

absl::Status Replicator::SwapGradients(int bucket) {
  ShardStore& own = shards_.own->store();
  ShardStore& twin_shard = shards_.twin_shard->store();
  SK_RETURN_IF_ERROR(own.EnsureGradient(bucket));
  SK_RETURN_IF_ERROR(twin_shard.EnsureGradient(bucket));
  SwapSlices(bucket, *own.slice(bucket).gradient, *twin_shard.slice(bucket).gradient);
  fresh_[bucket] = true;
  return absl::OkStatus();
}

absl::Status Replicator::SwapStaged(int bucket) {
  ShardStore& own = shards_.own->store();
  ShardStore& twin_shard = shards_.twin_shard->store();
  SK_RETURN_IF_ERROR(own.EnsureStaged(bucket));
  SK_RETURN_IF_ERROR(twin_shard.EnsureStaged(bucket));
  SwapSlices(bucket, *own.slice(bucket).staged, *twin_shard.slice(bucket).staged);
  return absl::OkStatus();
}

void Replicator::SwapSlices(int bucket, const Buffer& own, const Buffer& twins) {
  const ShardStore& store = shards_.own->store();
  const std::span<std::byte> outgoing = own.bytes();
  const std::span<std::byte> incoming = twins.bytes();
  Stream& stream = *lane_.stream;
  timer_.Time(kReplicate, stream, std::ssize(outgoing), [&] {
    if (!shards_.twin_shard->store().on_host()) {
      // What is sent must lie in the arena, whose slots are idle at a vote.
      const auto slot = store.ArenaBytes(store.plan().slot_offset(0), std::ssize(outgoing));
      stream.Copy(outgoing, slot.data());
      return Swap(slot, incoming);
    }
    Swap(outgoing, scratch_.first(incoming.size()));
    if (auto updated = shards_.twin_shard->UpdateOf(bucket); updated && !updated->Reached()) {
      stream.RunOnHost([updated] {
        for (Backoff backoff; !updated->Reached();) backoff.Pause();
      });
    }
    stream.Copy(scratch_.first(incoming.size()), incoming.data());
  });
}

void Replicator::Swap(std::span<const std::byte> outgoing, std::span<std::byte> incoming) {
  const int twin = group_.twins[group_.self];
  const int twin_of = shards_.twin_shard->store().member();
  std::vector<Transfer> transfers = {{twin, outgoing, {}}, {twin_of, {}, incoming}};
  if (twin == twin_of) transfers = {{twin, outgoing, incoming}};
  lane_.communicator->Exchange(std::move(transfers), *lane_.stream);
}

absl::Status Replicator::SendRest(const TrackedState& tracked) {
  const int twin = group_.twins[group_.self];
  auto request = group_.New<v1::ReplicateRequest>();
  request.set_generation(ToWire(group_.generation));
  size_t bytes = 0;
  const auto send_if_over = [&](size_t added) {
    if ((bytes += added) < kMaxMessageBytes / 4) return absl::OkStatus();
    const auto response = peers_.Call(group_.addresses[twin], request, group_.timeout);
    request.clear_writes();
    request.clear_chunks();
    bytes = 0;
    return group_.Explain(twin, "accept the data for its twin shard", response.status());
  };
  for (const PendingWrites::Writes* writes : shards_.own->pending_writes().writes()) {
    for (const v1::Write& write : *writes) {
      SK_RETURN_IF_ERROR(send_if_over((*request.add_writes() = write).ByteSizeLong()));
    }
  }
  for (v1::Chunk& chunk : tracked.ChangesSince(std::exchange(sent_, tracked))) {
    SK_RETURN_IF_ERROR(send_if_over((*request.add_chunks() = std::move(chunk)).ByteSizeLong()));
  }
  ShardStore& store = shards_.own->store();
  for (int bucket = 0; bucket < store.plan().bucket_count(); ++bucket) {
    for (const auto& piece : store.slice(bucket).pieces) request.add_scales(store.scale(piece));
  }
  request.set_last(true);
  return send_if_over(kMaxMessageBytes);
}

absl::Status Replicator::TakeRest() {
  ShardStore& store = shards_.twin_shard->store();
  v1::ReplicateRequest request;
  while (!request.last()) {
    auto next = received_.Pop(group_.timeout);
    SK_RETURN_IF_ERROR(group_.Explain(store.member(), "send the data for its twin", next.status()));
    request = *std::move(next);
    for (v1::Write& write : *request.mutable_writes()) {
      SK_RETURN_IF_ERROR(shards_.twin_shard->pending_writes().Propose(std::move(write)));
    }
    for (const v1::Chunk& chunk : request.chunks()) SK_RETURN_IF_ERROR(twin_tracked_.Apply(chunk));
  }
  SK_RETURN_IF_ERROR(CheckRange("the number of scales", request.scales_size(), store.piece_count(),
                                store.piece_count()));
  for (int bucket = 0; bucket < store.plan().bucket_count(); ++bucket) {
    for (const auto& piece : store.slice(bucket).pieces) {
      store.scale(piece) = request.scales(piece.index);
    }
  }
  return absl::OkStatus();
}

absl::Status Replicator::Receive(v1::ReplicateRequest request) {
  if (request.generation() != ToWire(group_.generation) || !shards_.twin_shard) {
    return Aborted("this worker is no twin in generation ", request.generation(), ".");
  }
  received_.Push(std::move(request));
  return received_.closed();
}

void Replicator::Abort() {
  peers_.Abort();
  received_.Close(absl::CancelledError("the step was aborted"));
}

}  // namespace shardkeep
