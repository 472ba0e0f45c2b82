#include "common/device/cuda/cuda_stream.h"

#include "common/base/clock.h"
#include "common/device/cuda/kernels.h"

namespace shardkeep {

void Await(const Event& event) {
  for (Backoff backoff; !event.Reached();) backoff.Pause();
}

CudaStream::CudaStream(std::shared_ptr<CudaContext> context, std::optional<StreamHandle> borrowed)
    : context_(std::move(context)),
      api_(context_->api()),
      owned_(!borrowed),
      handle_(borrowed ? *borrowed : context_->Note<StreamHandle>(api_.StreamCreate(), nullptr)) {}

CudaStream::~CudaStream() {
  if (scratch_ != nullptr) api_.FreeAsync(scratch_, handle_).IgnoreError();
  Drain();
  if (owned_ && handle_ != nullptr) api_.StreamDestroy(handle_).IgnoreError();
}

void CudaStream::Copy(std::span<const std::byte> source, std::byte* target) {
  if (!source.empty()) context_->Note(api_.MemcpyAsync(source, target, handle_));
}

void CudaStream::CopyRows(const RowsTask& task) {
  // CUDA takes no larger pitch, and rows that are so far apart are few.
  if (std::max(task.source_pitch, task.target_pitch) <= std::numeric_limits<int32_t>::max()) {
    return context_->Note(api_.Memcpy2DAsync(task, handle_));
  }
  for (int64_t row = 0; row < task.rows; ++row) {
    Copy({task.source + row * task.source_pitch, static_cast<size_t>(task.row_bytes)},
         task.target + row * task.target_pitch);
  }
}

void CudaStream::Accumulate(std::vector<AccumulateTask> tasks) {
  context_->Note(api_.Launch(tasks, handle_));
}

void CudaStream::Cast(std::vector<CastTask> tasks) { context_->Note(api_.Launch(tasks, handle_)); }

void CudaStream::Sum(const SumTask& task) {
  context_->Note(api_.Launch(std::span(&task, 1), handle_));
}

void CudaStream::Compare(std::vector<CompareTask> tasks) {
  context_->Note(api_.Launch(tasks, handle_));
}

void CudaStream::Fold(std::vector<FoldTask> tasks) {
  if (scratch_ == nullptr) {
    constexpr size_t kBytes = sizeof(kernels::FoldScratch);
    scratch_ = context_->Note<std::byte*>(api_.MallocAsync(kBytes, handle_), nullptr);
    if (scratch_ != nullptr) context_->Note(api_.ZeroAsync({scratch_, kBytes}, handle_));
  }
  if (scratch_ != nullptr) context_->Note(api_.Launch(tasks, scratch_, handle_));
}

void CudaStream::Update(std::vector<UpdateTask> tasks) {
  context_->Note(api_.Launch(tasks, handle_));
}

void CudaStream::RunOnHost(std::function<void()> work) {
  context_->Note(api_.LaunchHostFunc(std::move(work), handle_));
}

void CudaStream::Idle(absl::Duration duration) {
  context_->Note(api_.LaunchIdle(duration, handle_));
}

std::shared_ptr<CudaEvent> CudaStream::Record(EventKind kind) {
  auto event = std::make_shared<CudaEvent>(context_, kind);
  context_->Note(api_.EventRecord(event->handle(), handle_));
  return event;
}

void CudaStream::Wait(std::shared_ptr<Event> event) {
  context_->Note(api_.StreamWaitEvent(handle_, dynamic_cast<CudaEvent&>(*event).handle()));
}

void CudaStream::EndSpan(std::function<void(const Span&)> done) {
  observer_.Enqueue([this, start = std::move(span_start_), end = Record(EventKind::kTiming),
                     done = std::move(done)](Span&) {
    Await(*end);
    // The GPU gives the duration, and the host's clock the end, which is late by up to one poll.
    const int64_t end_ns = NowNs();
    const absl::Duration length =
        context_->Note(api_.EventElapsedTime(start->handle(), end->handle()), absl::ZeroDuration());
    done({end_ns - absl::ToInt64Nanoseconds(length), end_ns});
  });
}

void CudaStream::Drain() {
  Await(*Record());
  observer_.Drain();
}

}  // namespace shardkeep
