// A worker, and if need be the coordinator, inside the trainer's own process.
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
  // Its index among the GPUs. By default it is the local rank.
  std::optional<int> gpu;
  // HOST:PORT of a running coordinator. Without one, rank 0 runs it.
  std::string coordinator;
  // The host of rank 0, as the other ranks know it.
  std::string first_host = "127.0.0.1";
  // Takes the address of rank 0's coordinator, which is empty on other ranks, and returns it on
  // all. A secret may follow the address. It is needed only with several ranks and no
  // `coordinator`.
  std::function<absl::StatusOr<std::string>(const std::string&)> share_address;
  // As in SessionOptions.
  std::function<bool()> interrupted;
  // A lease after the session has closed, other ranks may still be at work, and may yet read this
  // one's shards. It is then asked ten times a second whether to stay for them; without it, yes.
  std::function<bool()> keep_serving;
  // As in SessionOptions.
  std::function<void()> release_memory;
};

// The worker takes its further settings from the variables that shardkeep-worker reads, and the
// coordinator its lease from $SHARDKEEP_LEASE. Closing the session stops both, once the other ranks
// have finished too, or at the timeout.
absl::StatusOr<std::unique_ptr<Session>> ConnectEmbedded(const EmbeddedOptions& options);

}  // namespace shardkeep
