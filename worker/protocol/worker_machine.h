#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "absl/time/time.h"
#include "shardkeep/v1/coordinator.pb.h"
#include "worker/protocol/shard_lifecycle.h"

namespace shardkeep {

// Decides what a worker does with a kept model, from one generation to the next and at its end. It
// has no thread, clock or I/O. Its driver does the work that the state names, and reports events.
//
//   State       Work                 Event                    Next state
//   kRunning    take steps           the generation ends      kReporting
//   kReporting  send request()       a proposal comes         kFetching, or kReady without a place
//   kFetching   fetch its shards     that is done, or fails   kReady, or kReporting
//   kReady      send request()       the layout is stored     kRunning, or kReporting as a spare
//   any                              the job cannot go on     kStopping
//   kStopping   save with the peers  that is over             kEnded
//
// A worker that holds shards gets to kEnded only through kStopping, unless it is known that they
// are safe elsewhere or no longer needed.
class WorkerMachine {
 public:
  enum class State { kRunning, kReporting, kFetching, kReady, kStopping, kEnded };

  // ---- The results of the driver's work

  struct GenerationEnded {
    v1::RecoverRequest::Fault fault;
    CommitId seen{};       // The last commit that the generation's Committer has seen.
    absl::Status failure;  // Set if another generation would end in the same way.
  };
  struct Answered {
    v1::RecoverResponse response;
  };
  // No answer has come within patience().
  struct Unanswered {
    std::string reason;
  };
  struct Fetched {
    absl::StatusOr<std::shared_ptr<ShardLifecycle::State>> shards;
  };
  struct Stopped {
    std::string message;
  };

  // ---- Events that may come at any time

  struct TrainerAttached {};
  // The trainer has ended normally, and no other will follow.
  struct TrainerFinished {};
  struct TrainerCrashed {
    std::string reason;
    bool final = false;  // A restart would not help.
  };
  // This process should end.
  struct ExitWanted {
    std::string reason;
  };
  // A peer, a launcher or the coordinator stops the job.
  struct StopOrdered {
    std::string reason;
  };
  // The coordinator does not count this worker among the model's any more.
  struct Disowned {
    enum class Shards {
      kAtRisk,
      kSafe,      // Other workers or a checkpoint have them.
      kUnwanted,  // The coordinator says that all trainers have finished.
    };
    absl::Status reason;
    Shards shards;
  };
  // The worker is being destroyed.
  struct Killed {
    absl::Status reason;
  };

  using Event =
      std::variant<GenerationEnded, Answered, Unanswered, Fetched, Stopped, TrainerAttached,
                   TrainerFinished, TrainerCrashed, ExitWanted, StopOrdered, Disowned, Killed>;

  // What the driver must do at once, beside the work of the new state.
  struct Actions {
    bool close_connections = false;  // The peers know that their generation has ended.
    bool open_shards = false;        // The last vote is settled, so peers may read the shards.
    bool dismiss_trainer = false;    // This worker has handed all its shards over.
    bool expect_trainer = false;     // A trainer that had finished is restarted with all others.
  };

  struct Settings {
    int rank;
    ModelId model;
    OfferId offer_id;
    absl::Duration lease;
    absl::Duration timeout;
  };

  // A worker whose `lifecycle` holds shards begins in kRunning, and any other in kReporting.
  WorkerMachine(const Settings& settings, ShardLifecycle& lifecycle);

  Actions Handle(const Event& event);
  // Judges what a job's record means for a worker that the coordinator has refused.
  static Disowned::Shards JudgeRecord(const v1::Job& job, ModelId model,
                                      uint64_t layout_generation);

  State state() const { return state_; }
  // Whether the generation that runs should be ended.
  bool must_halt() const;
  v1::RecoverRequest request() const;
  // How long to wait for the answer to request(). A coordinator that is `in_touch` is only waiting
  // for other workers.
  absl::Duration patience(bool in_touch) const;
  // The coordinator's last answer, which in kFetching has the proposal.
  const v1::RecoverResponse& answer() const { return answer_; }
  const v1::RecoveryPolicy& policy() const { return policy_; }
  const std::string& stop_reason() const { return stop_reason_; }
  // In kEnded, what to tell the trainer.
  const absl::Status& ending() const { return ending_; }

 private:
  enum class Trainer { kAbsent, kAttached, kCrashed, kFinished };

  Actions On(const GenerationEnded& event);
  Actions On(const Answered& event);
  Actions On(const Unanswered& event);
  Actions On(const Fetched& event);
  Actions On(const Stopped& event);
  Actions On(const TrainerAttached& event);
  Actions On(const TrainerFinished& event);
  Actions On(const TrainerCrashed& event);
  Actions On(const ExitWanted& event);
  Actions On(const StopOrdered& event);
  Actions On(const Disowned& event);
  Actions On(const Killed& event);

  Actions Follow(const v1::Keeping& keeping);
  bool holds_shards() const { return !lifecycle_.Held().empty(); }
  // Why this worker asks the coordinator for something other than a recovery, or an empty string.
  std::string urgency() const;
  void Stop(const std::string& reason);
  void End(const absl::Status& reason);
  // Enters the state that what is known by now calls for.
  void Proceed();

  const Settings settings_;
  ShardLifecycle& lifecycle_;
  State state_;
  Trainer trainer_;
  uint64_t generation_;  // The latest that it has heard of.
  v1::RecoveryPolicy policy_;
  v1::RecoverResponse answer_;
  std::optional<v1::RecoverRequest::Fault> fault_;  // Until the coordinator has heard of it.
  std::string crash_;                               // How the trainer has ended, in kCrashed.
  absl::Status failure_;  // Until the coordinator has chosen to go on in spite of it.
  std::string exit_reason_;
  std::string stop_reason_;
  absl::Status cannot_join_;  // It ends this worker once the coordinator has heard of it.
  absl::Status ending_;
};

}  // namespace shardkeep
