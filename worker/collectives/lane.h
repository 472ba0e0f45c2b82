#pragma once

#include <functional>
#include <memory>

#include "common/device/stream.h"
#include "worker/base/timeline.h"
#include "worker/collectives/communicator.h"
#include "worker/collectives/cross_group_all_reduce.h"

namespace shardkeep {

// A communicator and the stream that its collectives run on.
struct Lane {
  // Returns the first failure of either communicator. Thread-safe.
  absl::Status Poll() const {
    const absl::Status status = communicator->Poll();
    return status.ok() && cross_group ? cross_group->Poll() : status;
  }

  std::unique_ptr<Communicator> communicator;  // It connects the shard group.
  // Only the first lane has this, and only if the part has several shard groups.
  std::unique_ptr<CrossGroupAllReduce> cross_group;
  std::unique_ptr<Stream> stream;  // Destroyed first, which finishes its work.
};

// Records on the timeline how long a stream works on each stage.
class StageTimer {
 public:
  StageTimer(Timeline& timeline, const Delays& delays) : timeline_(timeline), delays_(delays) {}

  // Times what `enqueue` gives to `stream`. Once that has run, `done` is called on another thread.
  void Time(Stage stage, Stream& stream, int64_t bytes, const std::function<void()>& enqueue,
            std::function<void()> done = nullptr) const {
    stream.BeginSpan();
    // A sync round moves no bytes of the model, so all of its time counts as waiting for peers.
    if (bytes > 0 && delays_[stage] > absl::ZeroDuration()) stream.Idle(delays_[stage]);
    enqueue();
    stream.EndSpan([&timeline = timeline_, stage, bytes, done = std::move(done)](Span span) {
      if (bytes == 0) span.peer_wait_ns = span.end_ns - span.start_ns;
      timeline.AddSpan(stage, span, bytes);
      if (done) done();
    });
  }

 private:
  Timeline& timeline_;
  const Delays delays_;
};

// Called on another thread when a collective has run, with what Communicator::Poll then said.
using Completion = std::function<void(const absl::Status&)>;

}  // namespace shardkeep
