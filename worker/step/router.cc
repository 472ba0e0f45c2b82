#include "worker/step/router.h"

#include <map>

namespace shardkeep {
namespace {

// Extends `span`, which may be empty, to the end of `next`.
template <typename Byte>
void Extend(std::span<Byte>& span, std::span<std::byte> next) {
  Byte* const end = next.data() + next.size();
  span = {span.empty() ? next.data() : span.data(), end};
}

}  // namespace

absl::Status Router::Gather(std::span<const v1::Leg> legs) {
  SK_ASSIGN_OR_RETURN(const auto layout, RouteLayout::Make(store_.plan(), store_.member(), legs));
  std::vector<AccumulateTask> means;
  for (const Run& run : layout.as_trainer) {
    if (run.leg.array() != v1::Leg::ARRAY_GRADIENT) continue;
    const double scale = store_.scale(run.leg.tensor(), run.leg.bucket());
    means.push_back({reinterpret_cast<float*>(InBuffer(run).data()), run.piece.count,
                     static_cast<float>(scale / store_.plan().trainers())});
  }
  return TimeAndAwait(layout, [&] {
    for (const Run& run : layout.as_owner) Load(run);
    for (const Run& run : layout.as_trainer) {
      if (run.leg.owner() == store_.member()) Load(run);
    }
    Exchange(layout.as_owner, layout.as_trainer);
    plane_.first_lane().stream->Accumulate(std::move(means));
  });
}

absl::Status Router::Scatter(std::span<const v1::Leg> legs, bool staged) {
  SK_ASSIGN_OR_RETURN(const auto layout, RouteLayout::Make(store_.plan(), store_.member(), legs));
  std::vector<std::pair<std::span<std::byte>, std::byte*>> copies;
  for (const auto* runs : {&layout.as_owner, &layout.as_trainer}) {
    for (const Run& run : *runs) {
      if (run.leg.owner() != store_.member()) continue;
      SK_ASSIGN_OR_RETURN(std::byte* const home, HomeOf(run, staged));
      copies.emplace_back(InBuffer(run), home + run.piece.offset * run.width);
    }
  }
  return TimeAndAwait(layout, [&] {
    Exchange(layout.as_trainer, layout.as_owner);
    for (const auto& [values, home] : copies) plane_.first_lane().stream->Copy(values, home);
  });
}

void Router::Load(const Run& run) {
  const ShardStore::Slice& slice = store_.slice(run.leg.bucket());
  const std::byte* source = store_.SliceWeights(run.leg.bucket());
  if (run.leg.array() != v1::Leg::ARRAY_WEIGHTS) {
    const auto& array = run.leg.array() == v1::Leg::ARRAY_MASTERS ? slice.master : slice.gradient;
    source = array ? array->as<std::byte>() : nullptr;
  }
  Stream& stream = *plane_.first_lane().stream;
  const std::span<std::byte> target = InBuffer(run);
  if (source == nullptr) {
    return stream.Accumulate({{reinterpret_cast<float*>(target.data()), run.piece.count, 0}});
  }
  stream.Copy({source + run.piece.offset * run.width, target.size()}, target.data());
}

absl::StatusOr<std::byte*> Router::HomeOf(const Run& run, bool staged) {
  const int bucket = run.leg.bucket();
  const DType dtype = store_.plan().buckets()[bucket].dtype;
  const auto expected = IsHalf(dtype) ? v1::Leg::ARRAY_MASTERS : v1::Leg::ARRAY_WEIGHTS;
  if (run.leg.array() != expected || dtype == DType::kRaw) {
    return Invalid("a trainer can return only float32 weights, masters and state.");
  }
  if (staged) {
    SK_RETURN_IF_ERROR(store_.EnsureStaged(bucket));
    return store_.slice(bucket).staged->as<std::byte>();
  }
  if (!IsHalf(dtype)) return store_.SliceWeights(bucket);
  v1::Range masters;
  masters.set_array(v1::Range::ARRAY_MASTERS);
  masters.set_bucket(bucket);
  SK_RETURN_IF_ERROR(store_.EnsureArray(masters));
  return store_.slice(bucket).master->as<std::byte>();
}

void Router::Exchange(std::span<const Run> outgoing, std::span<const Run> incoming) {
  const int self = store_.member();
  std::map<int, Transfer> by_peer;
  const auto with_peer_of = [&](const Run& run) -> Transfer& {
    const int peer = run.leg.owner() == self ? run.leg.trainer() : run.leg.owner();
    return by_peer.try_emplace(peer, Transfer{.member = peer}).first->second;
  };
  for (const Run& run : outgoing) Extend(with_peer_of(run).outgoing, InBuffer(run));
  for (const Run& run : incoming) Extend(with_peer_of(run).incoming, InBuffer(run));
  std::vector<Transfer> transfers;
  for (const auto& [peer, transfer] : by_peer) {
    if (peer != self) transfers.push_back(transfer);
  }
  const Lane& lane = plane_.first_lane();
  if (!transfers.empty()) lane.communicator->Exchange(std::move(transfers), *lane.stream);
}

absl::Status Router::TimeAndAwait(const RouteLayout& layout, const std::function<void()>& enqueue) {
  int64_t bytes = 0;
  for (const Run& run : layout.as_trainer) bytes += run.bytes();
  plane_.shard().Drain();  // The last update may still be reading or writing the slices.
  timer_.Time(kGather, *plane_.first_lane().stream, bytes, enqueue);
  return plane_.gatherer().Drain();
}

}  // namespace shardkeep
