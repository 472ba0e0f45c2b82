#pragma once

#include <map>
#include <memory>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "common/device/cuda/cuda_api.h"

namespace shardkeep {

// What the objects of one CudaDevice share: the API, its first failure, and events. Thread-safe.
class CudaContext {
 public:
  explicit CudaContext(std::shared_ptr<CudaApi> api) : api_(std::move(api)) {}
  CudaContext(const CudaContext&) = delete;
  ~CudaContext() {
    for (const auto& [kind, event] : spare_events_) api_->EventDestroy(event).IgnoreError();
  }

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

  // A step uses hundreds of events, and making one costs more than recording it.
  EventHandle TakeEvent(EventKind kind) {
    {
      const absl::MutexLock lock(&mutex_);
      if (const auto spare = spare_events_.extract(kind)) return spare.mapped();
    }
    return Note<EventHandle>(api_->EventCreate(kind), nullptr);
  }
  void KeepEvent(EventKind kind, EventHandle event) {
    const absl::MutexLock lock(&mutex_);
    spare_events_.emplace(kind, event);
  }

 private:
  const std::shared_ptr<CudaApi> api_;
  mutable absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::multimap<EventKind, EventHandle> spare_events_ ABSL_GUARDED_BY(mutex_);
};

// Owns an event.
class CudaEvent final : public Event {
 public:
  CudaEvent(std::shared_ptr<CudaContext> context, EventHandle handle)
      : context_(std::move(context)), handle_(handle) {}
  // Borrows an event from the context's pool. Record it before any other use.
  CudaEvent(std::shared_ptr<CudaContext> context, EventKind kind)
      : context_(std::move(context)), handle_(context_->TakeEvent(kind)), pool_(kind) {}
  CudaEvent(const CudaEvent&) = delete;
  ~CudaEvent() override {
    if (handle_ == nullptr) return;
    pool_ ? context_->KeepEvent(*pool_, handle_)
          : context_->api().EventDestroy(handle_).IgnoreError();
  }

  EventHandle handle() const { return handle_; }
  // This is true after a GPU has failed, since nobody should wait for it any more.
  bool Reached() const override {
    return context_->Note(context_->api().EventQuery(handle_), true);
  }

 private:
  const std::shared_ptr<CudaContext> context_;
  const EventHandle handle_;
  const std::optional<EventKind> pool_;
};

}  // namespace shardkeep
