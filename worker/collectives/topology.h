#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/device/device.h"
#include "common/net/local_socket.h"
#include "worker/collectives/communicator.h"
#include "worker/collectives/rendezvous.h"

namespace shardkeep {

class NcclApi;

// All that is needed to connect a group.
struct Topology {
  struct Member {
    int rank;            // Its rank in the job, which errors name.
    bool shares_memory;  // Whether it shares memory with this member.
    int host = 0;        // Equal for the members of one host.
  };

  std::vector<Member> members;
  int self;
  // Whether any two members need Gloo. All members then take part in setting it up.
  bool uses_gloo;
  std::string host;  // Gloo listens on it.
  absl::Duration connect_timeout;
  absl::Duration collective_timeout;

  Device& device;
  const Buffer* arena;  // Must outlive the communicators. NCCL needs none.
  Rendezvous& rendezvous;
  const Interrupt& interrupt;               // Cancels connecting. Must outlive the communicators.
  std::shared_ptr<NcclApi> nccl = nullptr;  // If set, all collectives use NCCL.
  int64_t slice_floats = 32;  // The size of the largest reduction, which NCCL prepares for.
  // Any communicator that will share a stream with the new ones. They then fail together.
  const Communicator* sibling = nullptr;
  std::string token = {};  // The job's. Both ends of a Gloo link prove that they know it.
};

// Connects `count` independent communicators. All members call it together.
absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> Connect(const Topology& topology,
                                                                   int count);

}  // namespace shardkeep
