// What a plan costs one member, in memory and in communication.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "common/sharding/plan.h"

namespace shardkeep {

// It indexes arrays, and so is a plain enum.
enum MemoryKind {
  kWeights,
  kGradientBuffers,
  kGradientShard,
  kMasters,
  kMoments,
  kTwin,
  kRestorePoint,
  kMemoryKinds
};

// The names that the metrics use.
inline constexpr std::array<const char*, kMemoryKinds> kMemoryNames = {
    "parameters", "gradient_buffers", "gradient_shard", "master_weights", "optimizer_state",
    "twin",       "restore_point"};

// How a model is trained.
struct Usage {
  int moments = 2;    // As in ModelSpec.
  bool kept = false;  // Its owners have a private copy of their weights.
  bool twin = false;
};

struct Footprint {
  using Bytes = std::array<int64_t, kMemoryKinds>;

  int64_t device_total() const { return std::accumulate(device.begin(), device.end(), int64_t{0}); }
  int64_t host_total() const { return std::accumulate(host.begin(), host.end(), int64_t{0}); }

  // On a CPU all memory counts as the device's.
  Bytes device{};
  Bytes host{};
  // The traffic of a typical step with one backward pass, within a host. It assumes that no gather
  // is saved because its bucket is still in a slot.
  int64_t collectives = 0;
  int64_t bytes_moved = 0;     // Their payload, of which a member sends all but its own slice.
  int64_t twin_transfers = 0;  // Each is one send and one receive.
};

// What an owner holds from the start: the arena and the sharded weights, and on a GPU the buffers
// that its collectives land in.
Footprint::Bytes FixedBytes(const Plan& plan);

Footprint FootprintOf(const Plan& plan, const Usage& usage);

// The bytes of one shard that a step changes, which is what an early commit must first copy.
int64_t RestorePointBytes(const Plan& plan, int moments);

}  // namespace shardkeep
