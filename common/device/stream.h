#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "common/device/tasks.h"

namespace shardkeep {

// When a stream ran some work, on the clock of common/base/clock.h.
struct Span {
  int64_t start_ns = 0;
  int64_t end_ns = 0;
  int64_t peer_wait_ns = 0;  // The part spent waiting for a slower member to arrive.
};

// A point in a stream's work.
class Event {
 public:
  virtual ~Event() = default;
  // Thread-safe.
  virtual bool Reached() const = 0;
};

// Runs work in the order given, asynchronously. All methods but Drain return at once, and the
// memory they name must stay valid until the work has run. One thread gives a stream its work.
// Destroying a stream drains it.
class Stream {
 public:
  virtual ~Stream() = default;

  // Either side may be staging memory.
  virtual void Copy(std::span<const std::byte> source, std::byte* target) = 0;
  virtual void CopyRows(const RowsTask& task) = 0;
  virtual void Accumulate(std::vector<AccumulateTask> tasks) = 0;
  virtual void Cast(std::vector<CastTask> tasks) = 0;
  virtual void Sum(const SumTask& task) = 0;
  virtual void Compare(std::vector<CompareTask> tasks) = 0;
  virtual void Fold(std::vector<FoldTask> tasks) = 0;
  virtual void Update(std::vector<UpdateTask> tasks) = 0;
  // Runs `work` on the host in its turn. It must not use the device, or wait for what does.
  virtual void RunOnHost(std::function<void()> work) = 0;
  // Keeps the stream idle for a while, for the flag --inject-delay.
  virtual void Idle(absl::Duration duration) = 0;

  virtual std::shared_ptr<Event> Record() = 0;
  // Holds later work back until `event`, of a stream of the same device, is reached.
  virtual void Wait(std::shared_ptr<Event> event) = 0;

  // `done` is called, perhaps on another thread, once the work between the two calls has run. Spans
  // do not nest, and a stream must not be drained within one.
  virtual void BeginSpan() = 0;
  virtual void EndSpan(std::function<void(const Span&)> done) = 0;

  // Blocks until all work has run. Collectives have deadlines and can be aborted, so this ends.
  virtual void Drain() = 0;
};

}  // namespace shardkeep
