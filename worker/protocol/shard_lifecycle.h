#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/base/ids.h"
#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

// The rules by which one worker changes, hands over and frees its shards, so that no commit is lost
// or applied twice. It uses no network, clock or tensor. Only Held,
// stored_generation and Supersedes are thread-safe.
class ShardLifecycle {
 public:
  // What a worker holds in one layout: its own shard, and its copy of another member's.
  class State {
   public:
    virtual ~State() = default;
    // Whether both shards have all that they need for the commit that is being voted on.
    virtual bool Ready() const = 0;
    virtual absl::Status Apply() = 0;
    // Discards the commit that was prepared.
    virtual void Drop() = 0;
    // Whether the last commit was early. RollBack then undoes all since the last that was not.
    virtual bool early() const = 0;
    virtual void RollBack() = 0;
    // The steps in the last commit that was not early.
    virtual int64_t steps() const = 0;
    // The places in the layout of the shards' owners, beginning with this worker's.
    virtual std::vector<int> places() const = 0;
  };

  // What to do next in a recovery.
  enum class Action {
    kReport,  // Report the last commit that this worker has seen.
    kFill,    // Fetch the shards that the proposed layout gives this worker, and call Filled.
    kAwait,   // Report that this worker is ready, and wait for the others.
    kRun,     // Take steps.
  };

  explicit ShardLifecycle(int rank) : rank_(rank) {}

  void Begin(std::shared_ptr<State> state, uint64_t generation);
  // Returns the state of the stored layout, or null.
  std::shared_ptr<State> current() const { return current_.state; }
  // Returns that state, followed by the state of the proposed layout if there is one.
  std::vector<std::shared_ptr<State>> Held() const;
  // The generation of the stored layout, or zero if this worker is not in it.
  uint64_t stored_generation() const;
  // Whether the job has gone on from that layout, so that one of its holders must not stop it.
  bool Supersedes(uint64_t layout_generation) const;

  // Returns the commit to vote on. Fails unless the shards are ready for a vote of yes.
  absl::StatusOr<CommitId> NextCommit() const;
  // Calls `apply` for a commit that has been decided, unless it has been applied already.
  absl::Status Commit(CommitId commit, const std::function<absl::Status()>& apply);

  // Call this when a generation ends, with the last commit that its Committer has seen.
  void EndGeneration(CommitId seen);
  // Returns the last commit that this worker knows of, which it reports in a recovery.
  CommitId seen() const { return std::max(seen_, last_commit_); }
  // Returns the last commit that it has applied and that was not early.
  CommitId last_final() const { return last_final_; }
  // Acts on the coordinator's answer in a recovery, and returns what to do next.
  absl::StatusOr<Action> Follow(const v1::Keeping& keeping);
  void Filled(std::shared_ptr<State> state, const v1::Keeping& keeping);

  // These two are for a job that stops. The second returns the state of that layout at that commit,
  // rolled back if that was early. No later commit can then be reached.
  v1::Holdings Describe() const;
  absl::StatusOr<std::shared_ptr<State>> AtCommit(uint64_t layout_generation, CommitId commit);

 private:
  struct Kept {
    std::shared_ptr<State> state;
    uint64_t generation = 0;  // The generation in which its layout was made.
  };

  void Set(Kept& kept, Kept value);

  const int rank_;
  CommitId last_commit_{};  // It holds for both states.
  CommitId last_final_{};
  CommitId seen_{};
  absl::Status damage_;        // Why a commit has been applied only in part.
  mutable absl::Mutex mutex_;  // Guards changes to the two states, and reads on other threads.
  Kept current_;
  Kept candidate_;
};

}  // namespace shardkeep
