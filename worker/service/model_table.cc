#include "worker/service/model_table.h"

#include <algorithm>

namespace shardkeep {

void ModelTable::Serve(Membership& membership) {
  const absl::MutexLock lock(&mutex_);
  membership_ = &membership;
  Inherit();
}

void ModelTable::Inherit() {
  const uint64_t id = membership_ != nullptr ? membership_->job_view().kept_model() : 0;
  if (id == 0 || id == std::exchange(last_kept_, id)) return;
  if (std::ranges::count(models_, ModelId{id}, &ModelRuntime::id) > 0) return;
  models_.push_back(
      std::make_shared<ModelRuntime>(options_, *membership_, telemetry_, ModelId{id}));
}

std::shared_ptr<ModelRuntime> ModelTable::Kept() {
  const absl::MutexLock lock(&mutex_);
  const auto found = std::ranges::find_if(models_, &ModelRuntime::kept);
  return found == models_.end() ? nullptr : *found;
}

std::shared_ptr<ModelRuntime> ModelTable::LastKept() {
  const absl::MutexLock lock(&mutex_);
  const auto found =
      std::find_if(models_.rbegin(), models_.rend(), std::mem_fn(&ModelRuntime::was_kept));
  return found == models_.rend() ? nullptr : *found;
}

std::optional<v1::StopOutcome> ModelTable::LastOutcome() {
  if (const auto model = LastKept()) return model->rescue().outcome();
  const absl::MutexLock lock(&mutex_);
  return last_outcome_;
}

void ModelTable::NoteOutcomes() {
  for (const auto& model : models_) {
    if (model->was_kept()) last_outcome_ = model->rescue().outcome();
  }
}

void ModelTable::Add(std::shared_ptr<ModelRuntime> model) {
  const absl::MutexLock lock(&mutex_);
  models_.push_back(std::move(model));
}

std::shared_ptr<ModelRuntime> ModelTable::Find(ModelId id) {
  const absl::MutexLock lock(&mutex_);
  const auto found = std::ranges::find(models_, id, &ModelRuntime::id);
  return found == models_.end() ? nullptr : *found;
}

bool ModelTable::AnyAtWork() {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::any_of(models_, &ModelRuntime::at_work);
}

bool ModelTable::AnyConnected() {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::any_of(models_, [](const auto& model) {
    if (model->kept()) return model->holds_shards();  // Evicting it now would lose them.
    const std::shared_ptr<GenerationScope> scope = model->scope();
    return scope && scope->data_plane() != nullptr && scope->halted().ok();
  });
}

void ModelTable::Clear(const absl::Status& reason) {
  {
    const absl::MutexLock lock(&mutex_);
    membership_ = nullptr;
  }
  for (const auto& model : TakeAll()) model->Fail(reason);
}

bool ModelTable::OnDisowned(const absl::Status& reason) {
  Models models;
  {
    const absl::MutexLock lock(&mutex_);
    models = models_;
  }
  bool all = true;
  for (const auto& model : models) all = model->OnDisowned(reason) && all;
  if (!all) return false;
  for (const auto& model : TakeAll()) model->OnDisowned(reason);
  return true;
}

ModelTable::Models ModelTable::TakeAll() {
  const absl::MutexLock lock(&mutex_);
  NoteOutcomes();
  last_kept_ = 0;
  return std::exchange(models_, {});
}

std::vector<ModelId> ModelTable::HeldModels() {
  const absl::MutexLock lock(&mutex_);
  std::vector<ModelId> ids;
  for (const auto& model : models_) {
    if (const auto id = model->id()) ids.push_back(*id);
  }
  return ids;
}

void ModelTable::OnView(const v1::HeartbeatResponse& view) {
  telemetry_.coordinator_heard_ns = NowNs();
  for (const v1::ModelView& item : view.models()) {
    if (const auto model = Find(ModelId{item.id()})) model->OnView(item, view.job());
  }
  Models disposable;  // They are destroyed after the lock is released.
  const absl::MutexLock lock(&mutex_);
  Inherit();
  std::ranges::copy_if(models_, std::back_inserter(disposable), &ModelRuntime::disposable);
  NoteOutcomes();
  for (const auto& model : disposable) std::erase(models_, model);
}

}  // namespace shardkeep
