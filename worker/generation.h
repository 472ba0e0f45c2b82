#pragma once

#include <memory>
#include <vector>

#include "common/catalog.h"
#include "common/local_socket.h"
#include "worker/barrier_tree.h"
#include "worker/fetcher.h"
#include "worker/gatherer.h"
#include "worker/negotiation.h"
#include "worker/reducer.h"
#include "worker/replicator.h"
#include "worker/vote_tree.h"

namespace shardkeep {

// All of a model that depends on who its members are, wired together around its shards. A fault
// ends a generation; nothing in it holds state that they lack.
class Generation {
 public:
  // Makes or finds the shards. On a GPU it is given a lane, over which they can be filled. On a CPU
  // it is not, since links are made for an arena.
  using Obtain = std::function<absl::StatusOr<std::shared_ptr<Holding>>(Lane*)>;

  // All members call it together.
  static absl::StatusOr<std::unique_ptr<Generation>> Connect(const Surroundings& surroundings,
                                                             Negotiation& negotiation,
                                                             const Plan& plan, const Obtain& obtain,
                                                             const Interrupt& interrupt);
  ~Generation();

  // The shard group, and all members.
  const PeerGroup& group() const { return group_; }
  const PeerGroup& everyone() const { return everyone_; }
  const Division& division() const { return division_; }
  const v1::Cell& cell() const { return division_.cell(everyone_.self); }
  // Whether this is the first member of its part.
  bool leads_part() const { return division_.leaders()[cell().part()] == everyone_.self; }
  const Catalog& catalog() const { return catalog_; }
  // By tensor of this member's part.
  const std::vector<Catalog::Entry>& entries() const { return catalog_.entries[cell().part()]; }
  Lane& first_lane() { return lanes_[0]; }
  Holding& holding() { return *holding_; }
  Reducer& reducer() { return *reducer_; }
  Replicator& replicator() { return *replicator_; }
  Gatherer& gatherer() { return *gatherer_; }
  // Of all members, and of this one's part. In a model of one part they are the same.
  VoteTree& votes() { return *votes_; }
  VoteTree& part_votes() { return part_votes_ ? *part_votes_ : *votes_; }
  // Both are of this member's part, and are used only on a GPU.
  BarrierTree& meetings() { return meetings_; }
  BarrierTree& confirmations() { return confirmations_; }
  ShardGate& gate() { return holding_->own->gate(); }
  Fetcher& fetcher() { return *fetcher_; }
  // Whether training gathers sharded buckets in collectives. Over shared memory nothing is faster
  // than that each member reads what it wants.
  bool gathers_together() const { return gathers_together_; }

  // How many of the model's members share this one's host.
  int members_on_host() const { return members_on_host_; }
  // Room for a bucket that this worker gathers only because other members want it.
  absl::StatusOr<std::byte*> SpareBucket(int bucket);
  // Frees it, unless steps need it. The lanes must be idle.
  void DropSpareBucket();

  // On a GPU, on all members: calls `done`, on another thread, once the collectives so far have
  // ended well on every member of the part, or have not. Later work on the first lane follows them
  // all.
  void Confirm(Completion done);
  // Calls `work` once no confirmation is under way, which may be at once. Thread-safe.
  void AfterConfirmations(std::function<void()> work) { confirmer_.RunOnHost(std::move(work)); }
  void AwaitConfirmations() { confirmer_.Drain(); }

  // The first failure of any collective so far. Thread-safe.
  absl::Status Poll() const;
  // Makes all work in flight, and all later work, fail at once. Thread-safe.
  void Abort();
  // Waits until no work is in flight.
  void Drain();

 private:
  Generation(const Negotiation& negotiation, Device& device);

  absl::Status MakeCatalog(Negotiation& negotiation);
  absl::Status Wire(const Surroundings& surroundings, Topology topology, bool over_shm);

  const Division division_;
  const PeerGroup everyone_;
  const PeerGroup group_;
  Catalog catalog_;
  Device& device_;
  int members_on_host_ = 0;
  std::shared_ptr<Holding> holding_;
  std::unique_ptr<Buffer> spare_;
  // Broadcasts use all lanes, and reductions the first: a reduction never starts before the
  // broadcasts of the step before it have ended.
  std::vector<Lane> lanes_;
  bool gathers_together_ = false;
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Reducer> reducer_;
  std::unique_ptr<Replicator> replicator_;
  std::unique_ptr<Gatherer> gatherer_;
  std::unique_ptr<VoteTree> votes_;
  std::unique_ptr<VoteTree> part_votes_;
  BarrierTree meetings_;
  BarrierTree confirmations_;
  CpuStream confirmer_;  // Destroyed first, which finishes its work.
};

}  // namespace shardkeep
