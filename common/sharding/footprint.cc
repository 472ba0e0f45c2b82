#include "common/sharding/footprint.h"

namespace shardkeep {
namespace {

constexpr int64_t kStateBytes = sizeof(float);

void AddTraffic(const Plan& plan, const Bucket& bucket, Footprint& footprint) {
  const auto add = [&](int64_t count, int64_t bytes) {
    footprint.collectives += count;
    footprint.bytes_moved += count * bytes;
  };
  if (bucket.fetched()) add(2, bucket.weight_bytes());  // For forward, and for backward.
  if (!bucket.trainable) return;
  add(1, bucket.elements * SizeOf(plan.travel_dtype(bucket)));
  if (plan.shard_groups() > 1) add(2, bucket.slice_elements * kStateBytes);
  if (!bucket.sharded) add(1, bucket.weight_bytes());
}

}  // namespace

Footprint::Bytes FixedBytes(const Plan& plan) {
  Footprint::Bytes bytes{};
  bytes[kWeights] = plan.weights_bytes() + plan.shards_bytes() + plan.fetch_bytes();
  for (const Bucket& bucket : plan.buckets()) {
    if (bucket.dtype == DType::kState) bytes[kMoments] += bucket.slice_bytes();
  }
  bytes[kWeights] -= bytes[kMoments];
  if (plan.device() == DeviceKind::kCpu) {
    // Only what is touched costs memory.
    if (plan.level() != Level::kOs) bytes[kGradientBuffers] = Plan::kSlots * plan.slot_bytes();
    return bytes;
  }
  const int64_t landing = kStateBytes + (plan.sends_halves() ? 2 * plan.members() : 0);
  bytes[kGradientBuffers] = plan.arena_capacity() - plan.weights_bytes() - plan.fetch_bytes() +
                            plan.largest_slice() * landing;
  bytes[kWeights] += plan.fetch_slot_bytes();
  return bytes;
}

Footprint FootprintOf(const Plan& plan, const Usage& usage) {
  Footprint footprint{.device = FixedBytes(plan)};
  const bool on_cpu = plan.device() == DeviceKind::kCpu;
  const bool twin = usage.twin && plan.members() > 1;
  Footprint::Bytes& state = plan.offloaded() ? footprint.host : footprint.device;
  int64_t& twins = (on_cpu ? footprint.device : footprint.host)[kTwin];
  for (const Bucket& bucket : plan.buckets()) {
    if (twin) twins += bucket.slice_bytes();
    // The results of an optimizer that runs in the trainers wait for a kept model's commit.
    if (usage.kept && (bucket.in_trainers || bucket.dtype == DType::kState)) {
      footprint.device[kGradientShard] += bucket.staged_bytes();
      if (twin) twins += bucket.staged_bytes();
    }
    if (bucket.dtype == DType::kByte) continue;
    AddTraffic(plan, bucket, footprint);
    if (usage.kept && !bucket.sharded) footprint.device[kMasters] += bucket.slice_bytes();
    if (!bucket.trainable) continue;
    const int64_t array = bucket.slice_elements * kStateBytes;
    const int64_t masters = bucket.dtype == DType::kFloat32 ? 0 : array;
    if (on_cpu && plan.level() == Level::kOs) {
      footprint.device[kGradientBuffers] += array * plan.members();
    }
    footprint.device[kGradientShard] += array;
    state[kMasters] += masters;
    const int moments = bucket.in_trainers ? 0 : usage.moments;
    state[kMoments] += moments * array;
    if (twin) twins += masters + (1 + moments) * array;
    footprint.twin_transfers += twin ? 1 : 0;
  }
  return footprint;
}

int64_t RestorePointBytes(const Plan& plan, int moments) {
  int64_t bytes = 0;
  for (const Bucket& bucket : plan.buckets()) {
    if (bucket.trainable || bucket.dtype == DType::kState) bytes += bucket.slice_bytes();
    if (!bucket.trainable) continue;
    const int arrays = (IsHalf(bucket.dtype) ? 1 : 0) + (bucket.in_trainers ? 0 : moments);
    bytes += arrays * bucket.slice_elements * kStateBytes;
  }
  return bytes;
}

}  // namespace shardkeep
