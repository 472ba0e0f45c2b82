#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/device/stream.h"

namespace shardkeep {

// A fixed pool of numbered events that a worker and its trainer share. Thread-safe.
//
// A fence stands for its latest record, and one that was never recorded counts as reached. So one
// side records and then says so; the other waits and then acknowledges; and only then may the fence
// be recorded again.
class Fences {
 public:
  virtual ~Fences() = default;

  virtual int size() const = 0;
  // Returns the handles for Device::ImportFences in another process.
  virtual absl::StatusOr<std::string> Export() const = 0;

  virtual void Record(int fence, Stream& stream) = 0;
  // Holds the stream's later work back. If the recording process dies, that may be for ever.
  virtual void Wait(int fence, Stream& stream) = 0;
  // Like Wait, for a stream handle of the kind that Device::BorrowStream takes.
  virtual void WaitOn(int fence, void* stream) = 0;
  virtual bool Reached(int fence) const = 0;
};

}  // namespace shardkeep
