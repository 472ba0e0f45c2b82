#pragma once

#include <memory>
#include <vector>

#include "common/net/local_socket.h"
#include "worker/peers/barrier_tree.h"
#include "worker/peers/model_members.h"
#include "worker/peers/vote_tree.h"
#include "worker/step/fetcher.h"
#include "worker/step/gatherer.h"
#include "worker/step/reducer.h"
#include "worker/step/replicator.h"

namespace shardkeep {

// Everything of a model that depends on who its members are: the communicators, the vote trees and
// the objects that use them. It is rebuilt after a fault, so all lasting state is in the shards.
class DataPlane {
 public:
  // Makes or finds the shards. On a GPU it is given a lane over which to fill them. On a CPU it
  // gets null, since the shards' arena must exist before the links do.
  using Obtain = std::function<absl::StatusOr<std::shared_ptr<ShardSet>>(Lane*)>;

  // All members call it together.
  static absl::StatusOr<std::unique_ptr<DataPlane>> Connect(
      const WorkerOptions& options, Telemetry& telemetry, absl::Duration lease,
      Negotiation& negotiation, const Plan& plan, const Obtain& obtain, const Interrupt& interrupt);
  ~DataPlane();

  const ModelMembers& members() const { return members_; }
  // The members that this one shards its tensors with.
  const PeerGroup& group() const { return group_; }
  // This member's own shard, and that shard's store and plan.
  Shard& shard() const { return *shards_->own; }
  ShardStore& store() const { return shard().store(); }
  const Plan& plan() const { return store().plan(); }
  bool on_gpu() const { return plan().device() != DeviceKind::kCpu; }

  Lane& first_lane() { return lanes_[0]; }
  ShardSet& shards() { return *shards_; }
  Reducer& reducer() { return *reducer_; }
  Replicator& replicator() { return *replicator_; }
  Gatherer& gatherer() { return *gatherer_; }
  // The votes among all members, and within this member's part. With one part they are the same.
  VoteTree& votes() { return votes_; }
  VoteTree& part_votes() { return part_votes_ ? *part_votes_ : votes_; }
  // Both barriers are within this member's part, and are used only on a GPU.
  BarrierTree& sync_barrier() { return sync_barrier_; }
  BarrierTree& confirmations() { return confirmations_; }

  Fetcher& fetcher() { return *fetcher_; }
  // Whether training gathers sharded buckets in collectives. Over shared memory it does not, since
  // it is fastest there for each member to read what it wants.
  bool gathers_together() const { return gathers_together_; }

  // Returns room for a bucket that this worker gathers only because other members want it.
  absl::StatusOr<std::byte*> SpareBucket(int bucket);
  // Frees that room, unless training needs it. The lanes must be idle.
  void DropSpareBucket();

  // These wait for the collectives so far, and then hold a vote that changes no state. The
  // callers of the first two look at the decision. The last fails if the vote is refused.
  absl::StatusOr<v1::Decision> VoteAmongAll(v1::Ballot ballot);
  absl::StatusOr<v1::Decision> VoteInPart(v1::Ballot ballot);
  absl::Status AgreeInPart(v1::Ballot ballot);
  // Waits until the collectives so far have succeeded. On a GPU the whole part must confirm that,
  // since NCCL can give one member garbage, and no error, when another fails.
  absl::Status AwaitCollectives();

  // Calls `done`, on another thread, once it is known whether the collectives so far have succeeded
  // on every member of the part. All members call it, on GPUs. Later work on the first lane waits.
  void Confirm(Completion done);
  // Calls `work` once no confirmation is under way, which may be at once. Thread-safe.
  void AfterConfirmations(std::function<void()> work) { confirmer_.RunOnHost(std::move(work)); }
  void AwaitConfirmations() { confirmer_.Drain(); }

  // Returns the first failure of any collective so far. Thread-safe.
  absl::Status Poll() const;
  // Makes all work in flight, and all later work, fail at once. Thread-safe.
  void Abort();
  // Waits until no work is in flight.
  void Drain();

 private:
  DataPlane(ModelMembers members, Device& device);

  absl::Status Wire(const WorkerOptions& options, Timeline& timeline, absl::Duration lease,
                    Topology topology, bool over_shm);

  const ModelMembers members_;
  const PeerGroup group_;
  Device& device_;
  std::shared_ptr<ShardSet> shards_;
  std::unique_ptr<Buffer> spare_;
  // Broadcasts use all lanes, and reductions the first: a reduction never starts before the
  // broadcasts of the step before it have ended.
  std::vector<Lane> lanes_;
  bool gathers_together_ = false;
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Reducer> reducer_;
  std::unique_ptr<Replicator> replicator_;
  std::unique_ptr<Gatherer> gatherer_;
  VoteTree votes_;
  std::optional<VoteTree> part_votes_;
  BarrierTree sync_barrier_;
  BarrierTree confirmations_;
  CpuStream confirmer_;  // Destroyed first, which finishes its work.
};

}  // namespace shardkeep
