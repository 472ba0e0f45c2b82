// Runs a worker, and if need be the coordinator, inside the trainer's own process.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "client/session.h"

namespace shardkeep {

struct EmbeddedOptions {
  int rank = 0;
  int world_size = 1;
  std::string job = "embedded";
  std::string device = "cpu";
  // The GPU's index. The default is the local rank.
  std::optional<int> gpu;
  // HOST:PORT of a running coordinator. Without one, rank 0 runs it.
  std::string coordinator;
  // The host of rank 0, as the other ranks know it.
  std::string first_host = "127.0.0.1";
  // Broadcasts the address of rank 0's coordinator: it is given that address on rank 0 and an empty
  // string elsewhere, and returns the address on all ranks. A secret may follow the address. It is
  // needed only with several ranks and no `coordinator`.
  std::function<absl::StatusOr<std::string>(const std::string&)> share_address;
  // As in SessionOptions.
  std::function<bool()> interrupted;
  // Other ranks may still need this rank's shards after its session has closed. From one lease
  // after the close, this is polled ten times a second for whether to stay. By default it stays.
  std::function<bool()> keep_serving;
  // As in SessionOptions.
  std::function<void()> release_memory;
};

// The worker takes its further settings from the variables that shardkeep-worker reads, and the
// coordinator its lease from $SHARDKEEP_LEASE. Closing the session stops both, once the other ranks
// have finished too, or at the timeout.
absl::StatusOr<std::unique_ptr<Session>> ConnectEmbedded(const EmbeddedOptions& options);

}  // namespace shardkeep
