// What `./dev fuzz` gives to libFuzzer, and the tests to seeded bytes. They fail by crashing, and
// return whether some of the input was accepted.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace shardkeep {

// Reads and exports a checkpoint: its manifest from the second line on, a zero, and its shard.
bool FuzzCheckpoint(std::span<const uint8_t> input);
std::string ValidCheckpoint();

// Applies a run of requests to a job, and describes the job after each.
bool FuzzCoordinator(std::span<const uint8_t> input);

// Sends a peer's requests to a worker that holds a model, and to the rules of the vote.
bool FuzzWorker(std::span<const uint8_t> input);

}  // namespace shardkeep
