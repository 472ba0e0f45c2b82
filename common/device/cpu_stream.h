#pragma once

#include <deque>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/device/stream.h"

namespace shardkeep {

// A Stream on the host: a thread with a queue, or the caller's thread, which does work at once.
class CpuStream final : public Stream {
 public:
  explicit CpuStream(bool own_thread = true);
  ~CpuStream() override;

  // Runs `work` in its turn. It may add to the peer wait of the span that it is part of.
  void Enqueue(std::function<void(Span&)> work);

  void Copy(std::span<const std::byte> source, std::byte* target) override;
  void CopyRows(const RowsTask& task) override;
  void Accumulate(std::vector<AccumulateTask> tasks) override;
  void Cast(std::vector<CastTask> tasks) override;
  void Sum(const SumTask& task) override;
  void Compare(std::vector<CompareTask> tasks) override;
  void Fold(std::vector<FoldTask> tasks) override;
  void Update(std::vector<UpdateTask> tasks) override;
  void RunOnHost(std::function<void()> work) override;
  void Idle(absl::Duration duration) override;
  std::shared_ptr<Event> Record() override;
  void Wait(std::shared_ptr<Event> event) override;
  void BeginSpan() override;
  void EndSpan(std::function<void(const Span&)> done) override;
  void Drain() override;

 private:
  template <typename Task>
  void EnqueueTasks(std::vector<Task> tasks);
  // The work of a span is held back until it is complete, so that the thread wakes once for it.
  void Hold(bool held);
  void Run();

  absl::Mutex mutex_;
  std::deque<std::function<void(Span&)>> queue_ ABSL_GUARDED_BY(mutex_);  // Null ends the thread.
  bool held_ ABSL_GUARDED_BY(mutex_) = false;
  Span span_;
  std::thread thread_;
};

}  // namespace shardkeep
