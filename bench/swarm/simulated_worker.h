#pragma once

#include <memory>
#include <optional>

#include "worker/peers/membership.h"
#include "worker/protocol/shard_lifecycle.h"

namespace shardkeep {

// A GPU worker without a GPU. It has a real worker's connection, lease and ShardLifecycle, and
// makes the same calls to the coordinator, but holds no tensor and connects to no peer.
class SimulatedWorker final : Membership::Observer {
 public:
  SimulatedWorker(int rank, int world_size) : rank_(rank), world_size_(world_size) {}
  ~SimulatedWorker() override { membership_ = nullptr; }

  absl::Status Register(const Address& coordinator);
  // Opens a model, short of connecting to its peers. The coordinator must
  // propose that plan.
  absl::Status Open(const v1::ModelSpec& spec, uint64_t plan_digest);
  // Asks for twins as steps() does, and goes on in the next generation.
  absl::Status Keep();
  // Waits to hear of a fault, and goes on in the next generation.
  absl::Status Outlive();
  void Stop() { membership_->Deregister(); }

  // The layout of the present generation.
  const v1::Layout& layout() const { return layout_; }

 private:
  std::vector<ModelId> HeldModels() override;
  void OnView(const v1::HeartbeatResponse& view) override;
  bool OnDisowned(const absl::Status& reason) override;

  template <typename Request>
  auto Call(Request request);
  absl::Status Recover(v1::RecoverRequest::Fault fault);
  // The first member tells all others NCCL's id. Those of one host learn each other's sockets, as
  // in MapNeighbours.
  absl::Status Rendezvous(int first_rank);
  absl::Status Put(const std::string& key, size_t bytes);
  absl::Status Get(const std::string& key);

  const int rank_;
  const int world_size_;
  const uint64_t offer_id_ = RandomId();
  v1::ModelRef model_;
  v1::Layout layout_;
  ShardLifecycle lifecycle_{rank_};
  absl::Mutex mutex_;
  std::optional<ModelId> held_ ABSL_GUARDED_BY(mutex_);
  uint64_t heard_generation_ ABSL_GUARDED_BY(mutex_) = 0;
  std::unique_ptr<Membership> membership_;
};

}  // namespace shardkeep
