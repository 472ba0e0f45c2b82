// Identifiers that are all 64-bit numbers on the wire, and must not be mixed up in code.
#pragma once

#include <cstdint>

namespace shardkeep {

// Assigned by the coordinator, and unique within a job.
enum class ModelId : uint64_t {};
// Rises at every change to a group.
enum class GenerationId : uint64_t {};
// Drawn by a worker for each offer of a model, so that repeating the offer does no harm.
enum class Ticket : uint64_t {};

template <typename Id>
constexpr uint64_t ToWire(Id id) {
  return static_cast<uint64_t>(id);
}

// Never zero.
uint64_t RandomId();

}  // namespace shardkeep
