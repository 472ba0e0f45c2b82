// Identifiers that are all 64-bit numbers on the wire, and must not be mixed up in code.
#pragma once

#include <cstdint>

namespace shardkeep {

// Assigned by the coordinator, and unique within a job.
enum class ModelId : uint64_t {};
// Rises at every change to a group.
enum class GenerationId : uint64_t {};
// Drawn by a worker for each offer of a model, so that repeating the offer does no harm.
enum class OfferId : uint64_t {};

// Numbers a model's commits, from 1. Zero stands for no commit.
enum class CommitId : uint64_t {};
// Names the values that a model's shards have between two steps. It counts the steps that have been
// voted on, refused ones included.
enum class ShardVersion : uint64_t {};

template <typename Id>
constexpr uint64_t ToWire(Id id) {
  return static_cast<uint64_t>(id);
}

template <typename Id>
constexpr Id Next(Id id) {
  return Id{ToWire(id) + 1};
}

// Returns a random number that is not zero.
uint64_t RandomId();

}  // namespace shardkeep
