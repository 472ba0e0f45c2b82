#include "common/device/cpu_stream.h"

#include <algorithm>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/base/clock.h"
#include "common/device/cpu_kernels.h"

namespace shardkeep {
namespace {

struct CpuEvent final : Event {
  bool Reached() const override { return reached.HasBeenNotified(); }

  absl::Notification reached;
};

void AwaitEvent(Event& event) { dynamic_cast<CpuEvent&>(event).reached.WaitForNotification(); }

}  // namespace

CpuStream::CpuStream(bool own_thread) {
  if (own_thread) thread_ = std::thread([this] { Run(); });
}

CpuStream::~CpuStream() {
  if (!thread_.joinable()) return;
  Enqueue(nullptr);
  thread_.join();
}

void CpuStream::Enqueue(std::function<void(Span&)> work) {
  if (!thread_.joinable()) return work(span_);
  const absl::MutexLock lock(&mutex_);
  queue_.push_back(std::move(work));
}

template <typename Task>
void CpuStream::EnqueueTasks(std::vector<Task> tasks) {
  Enqueue([tasks = std::move(tasks)](Span&) {
    for (const Task& task : tasks) RunOnCpu(task);
  });
}

void CpuStream::Copy(std::span<const std::byte> source, std::byte* target) {
  Enqueue([=](Span&) { CopyOnCpu(source, target); });
}

void CpuStream::CopyRows(const RowsTask& task) {
  Enqueue([task](Span&) {
    for (int64_t row = 0; row < task.rows; ++row) {
      CopyOnCpu({task.source + row * task.source_pitch, static_cast<size_t>(task.row_bytes)},
                task.target + row * task.target_pitch);
    }
  });
}

void CpuStream::Accumulate(std::vector<AccumulateTask> tasks) { EnqueueTasks(std::move(tasks)); }

void CpuStream::Cast(std::vector<CastTask> tasks) { EnqueueTasks(std::move(tasks)); }

void CpuStream::Sum(const SumTask& task) {
  std::vector<AccumulateTask> additions;  // This stream runs the tasks of a batch in order.
  additions.reserve(task.parts);
  for (int part = 0; part < task.parts; ++part) {
    additions.push_back({.target = task.target,
                         .count = task.count,
                         .scale = part == 0 ? 0.0F : 1.0F,
                         .addend = static_cast<const std::byte*>(task.addends) +
                                   part * task.count * SizeOf(task.dtype),
                         .addend_dtype = task.dtype});
  }
  EnqueueTasks(std::move(additions));
}

void CpuStream::Compare(std::vector<CompareTask> tasks) {
  Enqueue([tasks = std::move(tasks)](Span&) {
    for (const auto& [first, second, count, differs] : tasks) {
      if (!std::equal(first, first + count, second)) *differs = 1;
    }
  });
}

void CpuStream::Fold(std::vector<FoldTask> tasks) { EnqueueTasks(std::move(tasks)); }

void CpuStream::Update(std::vector<UpdateTask> tasks) { EnqueueTasks(std::move(tasks)); }

void CpuStream::RunOnHost(std::function<void()> work) {
  Enqueue([work = std::move(work)](Span&) { work(); });
}

void CpuStream::Idle(absl::Duration duration) {
  Enqueue([=](Span&) { absl::SleepFor(duration); });
}

std::shared_ptr<Event> CpuStream::Record() {
  auto event = std::make_shared<CpuEvent>();
  Enqueue([event](Span&) { event->reached.Notify(); });
  return event;
}

void CpuStream::Wait(std::shared_ptr<Event> event) {
  Enqueue([event = std::move(event)](Span&) { AwaitEvent(*event); });
}

void CpuStream::BeginSpan() {
  Hold(true);
  Enqueue([](Span& span) { span = {.start_ns = NowNs()}; });
}

void CpuStream::EndSpan(std::function<void(const Span&)> done) {
  Enqueue([done = std::move(done)](Span& span) {
    span.end_ns = NowNs();
    done(span);
  });
  Hold(false);
}

void CpuStream::Hold(bool held) {
  const absl::MutexLock lock(&mutex_);
  held_ = held;
}

void CpuStream::Drain() { AwaitEvent(*Record()); }

void CpuStream::Run() {
  const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !held_ && !queue_.empty();
  };
  while (true) {
    std::function<void(Span&)> work;
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(&has_work));
      work = std::move(queue_.front());
      queue_.pop_front();
    }
    if (!work) return;
    work(span_);
  }
}

}  // namespace shardkeep
