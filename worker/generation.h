#pragma once

#include <memory>
#include <vector>

#include "common/local_socket.h"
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
  // All members call it together.
  static absl::StatusOr<std::unique_ptr<Generation>> Connect(const Surroundings& surroundings,
                                                             Negotiation& negotiation,
                                                             std::shared_ptr<Holding> holding,
                                                             const Interrupt& interrupt);
  ~Generation();

  const PeerGroup& group() const { return group_; }
  Holding& holding() { return *holding_; }
  Reducer& reducer() { return *reducer_; }
  Replicator& replicator() { return *replicator_; }
  Gatherer& gatherer() { return *gatherer_; }
  VoteTree& votes() { return *votes_; }
  ShardGate& gate() { return holding_->own->gate(); }
  Fetcher& fetcher() { return *fetcher_; }
  // Whether training gathers sharded buckets in collectives. Over shared memory nothing is faster
  // than that each member reads what it wants.
  bool gathers_together() const { return gathers_together_; }

  // The first failure of any collective so far. Thread-safe.
  absl::Status Poll() const;
  // Makes all work in flight, and all later work, fail at once. Thread-safe.
  void Abort();
  // Waits until no work is in flight.
  void Drain();

 private:
  Generation(PeerGroup group, std::shared_ptr<Holding> holding)
      : group_(std::move(group)), holding_(std::move(holding)) {}

  const PeerGroup group_;
  const std::shared_ptr<Holding> holding_;
  // Broadcasts use all lanes, and reductions the first: a reduction never starts before the
  // broadcasts of the step before it have ended.
  std::vector<Lane> lanes_;
  bool gathers_together_ = false;
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Reducer> reducer_;
  std::unique_ptr<Replicator> replicator_;
  std::unique_ptr<Gatherer> gatherer_;
  std::unique_ptr<VoteTree> votes_;
};

}  // namespace shardkeep
