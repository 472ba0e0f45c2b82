#include "worker/model_table.h"

#include <algorithm>

namespace shardkeep {

void ModelTable::Add(std::shared_ptr<HostedModel> model) {
  const absl::MutexLock lock(&mutex_);
  models_.push_back(std::move(model));
}

std::shared_ptr<HostedModel> ModelTable::Find(ModelId id) {
  const absl::MutexLock lock(&mutex_);
  const auto found = std::find_if(models_.begin(), models_.end(),
                                  [&](const auto& model) { return model->id() == id; });
  return found == models_.end() ? nullptr : *found;
}

bool ModelTable::AnyAtWork() {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::any_of(models_, &HostedModel::at_work);
}

void ModelTable::Clear(const absl::Status& reason) {
  Models dropped;
  {
    const absl::MutexLock lock(&mutex_);
    dropped.swap(models_);
  }
  for (const auto& model : dropped) model->Fail(reason);
}

std::vector<ModelId> ModelTable::HeldModels() {
  const absl::MutexLock lock(&mutex_);
  std::vector<ModelId> ids;
  for (const auto& model : models_) {
    if (const auto id = model->id()) ids.push_back(*id);
  }
  return ids;
}

void ModelTable::OnNews(const v1::HeartbeatResponse& news) {
  for (const v1::ModelNews& item : news.models()) {
    if (const auto model = Find(ModelId{item.id()})) model->OnNews(item);
  }
  Models spent;  // Destroyed outside the lock.
  const absl::MutexLock lock(&mutex_);
  std::erase_if(models_, [&](const auto& model) {
    return model->spent() && spent.emplace_back(model) != nullptr;
  });
}

}  // namespace shardkeep
