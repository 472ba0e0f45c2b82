#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "common/device/stream.h"

namespace shardkeep {

// What this member and one other send each other. Either part may be empty.
struct Transfer {
  int member;
  std::span<const std::byte> outgoing;
  std::span<std::byte> incoming;
};

// Collectives among the members of a group, who are numbered from zero.
//
// A collective is work on a stream: it returns at once. One thread issues them, in the same order
// on every member, and a communicator is used with one stream. On a CPU, what is sent must lie in
// the arena that the communicator was made for.
//
// A collective that fails still completes, with garbage in its outputs, and so do all after it.
// Only Poll tells the difference, so nothing may trust an output without asking. Under NCCL even
// that is not enough: the peers of a member that fails may get garbage and no error. An output is
// certain only once every member has polled.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // `send` has one equal slice for each member, and `sum` gets the sum of this member's.
  virtual void ReduceScatter(std::span<const float> send, float* sum, Stream& stream) = 0;
  // Like ReduceScatter, but also runs `squares` on `sum`, in order. A CPU does both in one pass.
  virtual void ReduceAndMeasure(std::span<const float> send, float* sum,
                                std::vector<FoldTask> squares, Stream& stream) {
    ReduceScatter(send, sum, stream);
    stream.Fold(std::move(squares));
  }
  // `slices` has one equal slice for each member, and this member's is in place.
  virtual void AllGather(std::span<std::byte> slices, Stream& stream) = 0;
  // Sums in place. All members get the same bits.
  virtual void AllReduce(std::span<double> values, Stream& stream) = 0;
  // Only the members named take part, each at most once.
  virtual void Exchange(std::vector<Transfer> transfers, Stream& stream) = 0;

  // Returns the first failure so far. Thread-safe.
  virtual absl::Status Poll() const = 0;
  // Fails all collectives, running and future. Thread-safe.
  virtual void Abort() = 0;
};

}  // namespace shardkeep
