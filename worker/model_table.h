#pragma once

#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "worker/hosted_model.h"
#include "worker/membership.h"

namespace shardkeep {

// The models that a worker holds, for a trainer or for its peers. It routes the coordinator's news
// to them, and drops them when they are spent. Thread-safe.
class ModelTable final : public Membership::Observer {
 public:
  void Add(std::shared_ptr<HostedModel> model);
  // Null if there is none.
  std::shared_ptr<HostedModel> Find(ModelId id);
  // Whether any may still have work to do.
  bool AnyAtWork();
  // Fails and drops them all.
  void Clear(const absl::Status& reason);

  std::vector<ModelId> HeldModels() override;
  void OnNews(const v1::HeartbeatResponse& news) override;
  void OnEvicted(const absl::Status& reason) override { Clear(reason); }

 private:
  using Models = std::vector<std::shared_ptr<HostedModel>>;

  absl::Mutex mutex_;
  Models models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
