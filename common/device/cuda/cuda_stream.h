#pragma once

#include <optional>

#include "common/device/cpu_stream.h"
#include "common/device/cuda/cuda_context.h"

namespace shardkeep {

// A Stream on a GPU. Its failures show in Device::Poll.
class CudaStream final : public Stream {
 public:
  // Creates a CUDA stream, unless one is `borrowed`.
  explicit CudaStream(std::shared_ptr<CudaContext> context,
                      std::optional<StreamHandle> borrowed = std::nullopt);
  ~CudaStream() override;

  static StreamHandle HandleOf(Stream& stream) { return dynamic_cast<CudaStream&>(stream).handle_; }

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
  std::shared_ptr<Event> Record() override { return Record(EventKind::kPlain); }
  void Wait(std::shared_ptr<Event> event) override;
  void BeginSpan() override { span_start_ = Record(EventKind::kTiming); }
  void EndSpan(std::function<void(const Span&)> done) override;
  void Drain() override;

 private:
  std::shared_ptr<CudaEvent> Record(EventKind kind);

  const std::shared_ptr<CudaContext> context_;
  CudaApi& api_;
  const bool owned_;
  StreamHandle handle_;
  std::byte* scratch_ = nullptr;  // Fold allocates it at its first call.
  std::shared_ptr<CudaEvent> span_start_;
  CpuStream observer_;  // Polls for the end of each span, in order.
};

// Polls for the event. Synchronising could not be cancelled, and can hold up other threads' calls.
void Await(const Event& event);

}  // namespace shardkeep
