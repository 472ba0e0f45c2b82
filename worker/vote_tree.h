#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "worker/committer.h"
#include "worker/device/stream.h"

namespace shardkeep {

// Carries a Committer's ballots and decisions over gRPC. Thread-safe.
class VoteTree {
 public:
  // A thousand members are four levels deep.
  static constexpr int kFanOut = 8;

  struct Options {
    std::string job;
    ModelId model;
    GenerationId generation;
    std::vector<int> ranks;              // By member.
    std::vector<std::string> addresses;  // By member.
    int self;
    absl::Duration timeout;
  };

  explicit VoteTree(Options options);
  ~VoteTree();

  // Casts this member's ballot and waits for the decision. Adds to `span.peer_wait_ns`.
  absl::StatusOr<v1::Decision> Vote(v1::Ballot ballot, Span& span);
  // Takes a child's ballot and waits for the decision.
  absl::StatusOr<v1::Decision> Relay(const v1::Ballot& ballot);
  // Ends all waits, present and future.
  void Abort();

 private:
  class Parent;

  const Options options_;
  const std::unique_ptr<Parent> parent_;  // Null at the root.
  absl::Mutex mutex_;
  Committer committer_ ABSL_GUARDED_BY(mutex_);
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace shardkeep
