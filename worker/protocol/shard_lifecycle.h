#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/base/ids.h"
#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

// The rules by which one worker changes, hands over and gives up its part of a model's state, so
// that no commit is lost or applied twice. It knows no network, clock or tensor. Only Held is
// thread-safe.
class ShardLifecycle {
 public:
  // What a worker holds in one layout: its own slices, and its ward's.
  class State {
   public:
    virtual ~State() = default;
    // Whether both have all that they need for the commit that is being voted on.
    virtual bool Ready() const = 0;
    virtual absl::Status Apply() = 0;
    // Forgets that commit.
    virtual void Drop() = 0;
  };

  // What to do next in a recovery.
  enum class Duty {
    kReport,  // Send the standing.
    kFill,    // Fetch what the proposal gives this worker, and call Filled.
    kAwait,   // Send that it is ready.
    kRun,     // Take steps.
  };

  explicit ShardLifecycle(int rank) : rank_(rank) {}

  void Begin(std::shared_ptr<State> state, uint64_t generation);
  // That of the layout, or null.
  std::shared_ptr<State> current() const;
  // That, and then any for the proposal.
  std::vector<std::shared_ptr<State>> Held() const;

  // Call before voting yes. Returns the commit to vote on.
  absl::StatusOr<CommitId> Promise() const;
  // Commit `commit` is decided. Calls `apply`, unless that commit has been applied.
  absl::Status Commit(CommitId commit, const std::function<absl::Status()>& apply);

  // A generation has ended, whose Committer had seen this commit.
  void EndGeneration(CommitId seen);
  // For the standing.
  CommitId seen() const { return std::max(seen_, last_commit_); }
  // Takes the coordinator's answer.
  absl::StatusOr<Duty> Follow(const v1::Keeping& keeping);
  void Filled(std::shared_ptr<State> state, const v1::Keeping& keeping);

 private:
  struct Kept {
    std::shared_ptr<State> state;
    uint64_t generation = 0;  // Of its layout.
  };

  void Set(Kept& kept, Kept value);

  const int rank_;
  CommitId last_commit_{};  // Of both states.
  CommitId seen_{};
  mutable absl::Mutex mutex_;  // For changes to these two, and for reads on other threads.
  Kept current_;
  Kept candidate_;
};

}  // namespace shardkeep
