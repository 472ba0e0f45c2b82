#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep {

// What each side of a link sends before a swap, to detect that they run different collectives.
struct Greeting {
  uint64_t operation = 0;
  uint64_t outgoing_bytes = 0;
  uint64_t incoming_bytes = 0;
};

// A connection to one peer, over which the two swap bytes. A swap is these five calls, in order;
// they are separate so that one thread can keep many links busy. Each wait has the deadline that
// the link was made with.
class Link {
 public:
  virtual ~Link() = default;

  // Offers `outgoing` to the peer. `landing` is where the peer's bytes go if they must be copied.
  virtual absl::Status Post(const Greeting& greeting, std::span<const std::byte> outgoing,
                            std::span<std::byte> landing) = 0;
  // Waits until the peer has posted too.
  virtual absl::StatusOr<Greeting> AwaitPeer() = 0;
  // Waits for the peer's bytes, and says where they are: at `landing`, or in the peer's own memory.
  virtual absl::StatusOr<const std::byte*> Receive() = 0;
  // Tells the peer that its bytes have been read.
  virtual absl::Status Release() = 0;
  // Waits until `outgoing` may be written again.
  virtual absl::Status Drain() = 0;

  // Ends all waits, present and future. Thread-safe. The connection stays open, so that the peer
  // does not take this member for the one that died.
  virtual void Abort() = 0;
};

// One link for each member. This member's own entry is null.
using Links = std::vector<std::unique_ptr<Link>>;

}  // namespace shardkeep
