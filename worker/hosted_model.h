#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>

#include "common/local_socket.h"
#include "common/mailbox.h"
#include "worker/attendance.h"
#include "worker/generation.h"

namespace shardkeep {

// The life of one model on a worker, on a thread of its own: negotiation, handing over the arena,
// steps, and then failure or leaving. Thread-safe.
class HostedModel {
 public:
  HostedModel(const Surroundings& surroundings, v1::Open open, Reply reply);
  ~HostedModel();

  void Deliver(v1::TrainerMessage request);
  // The trainer has finished with the model, or is gone. Peers that still need it hear `reason`.
  void Leave(const std::string& reason);
  // Breaks off all work, and tells the trainer.
  void Fail(const absl::Status& status);

  // Known once the coordinator has proposed a plan.
  std::optional<ModelId> id() const;
  void OnNews(const v1::ModelNews& news);
  // Takes a child's ballot; see VoteTree::Relay.
  absl::StatusOr<v1::Decision> RelayVote(const v1::Ballot& ballot);
  absl::StatusOr<std::string> ReadForPeer(const v1::ReadRequest& request);

  bool at_work() const { return !thread_done_; }
  // Whether neither the trainer nor any peer needs the model any more. Until then its connections
  // stay open, since closing one can discard what a slower peer has not read yet.
  bool spent() const;

 private:
  // Null until it is connected.
  Generation* generation() const;
  void Run(const v1::Open& open);
  // NCCL does not say which peer has failed. If one has, the coordinator will within a lease.
  void AwaitCulprit() const;
  absl::Status Live(const v1::Open& open);
  absl::Status HandOverArena();
  // Breaks off all work. The first status is kept as what this worker saw.
  void Halt(const absl::Status& status);
  absl::Status halted() const;
  void ReportDeparture();

  const Surroundings surroundings_;
  const Reply reply_;
  const Ticket ticket_{RandomId()};
  Mailbox<v1::TrainerMessage> requests_;
  Attendance attendance_;
  const Interrupt interrupt_;
  std::atomic<bool> trainer_knows_ = false;  // That the model is over, or it no longer cares.
  std::atomic<bool> peers_done_ = false;
  std::atomic<bool> thread_done_ = false;

  mutable absl::Mutex mutex_;
  absl::Status halted_ ABSL_GUARDED_BY(mutex_);
  std::optional<ModelId> id_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Departure> departure_ ABSL_GUARDED_BY(mutex_);
  // Set once by the model's thread: the generation under the lock, which other threads read it by.
  std::unique_ptr<ShardStore> store_;
  std::unique_ptr<Generation> generation_;

  std::thread thread_;
};

}  // namespace shardkeep
