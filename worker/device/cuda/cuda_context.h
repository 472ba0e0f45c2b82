#pragma once

#include <memory>

#include "absl/synchronization/mutex.h"
#include "worker/device/cuda/cuda_api.h"

namespace shardkeep {

// What all objects of one CudaDevice share: the table, and its first failure. Thread-safe.
class CudaContext {
 public:
  explicit CudaContext(std::shared_ptr<CudaApi> api) : api_(std::move(api)) {}

  CudaApi& api() const { return *api_; }

  // Keeps the failure of a call whose caller cannot return one.
  void Note(const absl::Status& status) {
    if (status.ok()) return;
    const absl::MutexLock lock(&mutex_);
    failure_.Update(WithContext(absl::StrCat("GPU ", api_->info().index), status));
  }
  template <typename T>
  T Note(const absl::StatusOr<T>& result, T fallback) {
    Note(result.status());
    return result.value_or(fallback);
  }

  absl::Status failure() const {
    const absl::MutexLock lock(&mutex_);
    return failure_;
  }

 private:
  const std::shared_ptr<CudaApi> api_;
  mutable absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

// Owns an event.
class CudaEvent final : public Event {
 public:
  CudaEvent(std::shared_ptr<CudaContext> context, EventHandle handle)
      : context_(std::move(context)), handle_(handle) {}
  CudaEvent(const CudaEvent&) = delete;
  ~CudaEvent() override {
    if (handle_ != nullptr) context_->api().EventDestroy(handle_).IgnoreError();
  }

  EventHandle handle() const { return handle_; }
  // A GPU that has failed will never reach it, so then this is true.
  bool Reached() const override {
    return context_->Note(context_->api().EventQuery(handle_), true);
  }

 private:
  const std::shared_ptr<CudaContext> context_;
  const EventHandle handle_;
};

}  // namespace shardkeep
