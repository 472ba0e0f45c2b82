#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "client/internal/connection.h"
#include "client/internal/fetch_scheduler.h"
#include "client/internal/gradient_scheduler.h"
#include "client/internal/trainer_arena.h"
#include "common/base/ids.h"
#include "common/sharding/tracked_state.h"

namespace shardkeep {

// One model's conversation with the worker: what has been asked, and what is known to be done.
// Messages are read only during calls. Not thread-safe.
class ModelChannel final : public GradientScheduler::Worker, public FetchScheduler::Worker {
 public:
  ModelChannel(std::shared_ptr<Connection> connection, const Plan& plan);
  // Leaves the model.
  ~ModelChannel() override;

  // Before any gradient or step, and again after Resume. The plan may have changed.
  void Attach(std::shared_ptr<TrainerArena> arena, ShardVersion version);

  // Sends a request and waits for its answer.
  absl::StatusOr<v1::WorkerMessage> Ask(v1::TrainerMessage request);
  // The same in two halves. A deferred step's second is Conclude.
  absl::Status Post(v1::TrainerMessage request);
  absl::StatusOr<v1::WorkerMessage> AwaitAnswer();
  absl::StatusOr<v1::WorkerMessage> Conclude(bool early);
  void OfferConclusion();
  bool deferred() const { return deferred_; }
  // Held back, and merged with like edits, until something else is sent.
  void Edit(const v1::Edit& edit);

  void Write(std::vector<AccumulateTask> tasks) override { arena_->Write(std::move(tasks)); }
  void Cast(std::vector<CastTask> tasks) override { arena_->Cast(std::move(tasks)); }
  absl::StatusOr<Gradient> Spill(const Gradient& gradient, int64_t bytes) override;
  absl::StatusOr<bool> BeginRound(const v1::BeginRound& round) override;
  absl::Status Issue(int bucket, std::optional<int> slot, const std::vector<int>& tensors) override;
  absl::StatusOr<bool> AwaitReduced(uint64_t count, absl::Duration patience) override;
  // Waits until an embedded worker has launched what this trainer has asked of it. Its collectives
  // and the trainer's own are then in the program's order, which is the same on all ranks.
  absl::Status AwaitLaunches();

  // Waits until the weights of these buckets are whole. That can be so in a model that has failed.
  absl::Status AwaitWeights(int first_bucket, int end_bucket);
  // Waits only until a stream can be made to wait for them, and does that. By default it is the
  // model's own.
  absl::Status FollowWeights(int first_bucket, int end_bucket, std::optional<void*> stream);
  // Whether all are whole. It does not wait.
  bool WeightsAreWhole();

  // These three work also in a model that has failed.
  absl::Status Fetch(int bucket, int slot, FetchScheduler::Company company) override;
  absl::StatusOr<std::optional<absl::Status>> AwaitFetch(int slot,
                                                         absl::Duration patience) override;
  absl::StatusOr<v1::Values> Read(v1::Read read);
  // Takes effect at the next step.
  void Change(v1::Write write);
  // Waits for the answer to a step that was interrupted, after which the version is known.
  absl::Status AwaitStep();

  absl::Status Track(absl::string_view state);
  // What came before the last answer to Resume or Load.
  const TrackedState& received() const { return received_; }
  // Waits for the Saved with this id, which it then forgets. Nothing if `patience` runs out.
  absl::StatusOr<std::optional<v1::Saved>> AwaitSave(uint64_t id, absl::Duration patience);
  void ExpectSave(uint64_t id) { saves_[id]; }

  // Whether the failure is one that Resume ends.
  bool interrupted() const { return interrupted_; }
  // Waits until the worker has said that it is, or that the model has failed for good.
  absl::Status AwaitInterruption();
  // With `keep_edits`, the arena's weights stay as they are if they are whole.
  absl::StatusOr<v1::Resumed> Resume(bool keep_edits);

  // Why the model cannot go on, as far as is known.
  const absl::Status& failure() const { return failure_; }

 private:
  enum class Weights { kInFlight, kQueued, kFollowed, kWhole };

  // Whether the worker ignores this trainer, whose weights may be of no step at all.
  bool unheard() const { return interrupted_ || cut_off_; }
  void Send(v1::TrainerMessage message);
  // Returns `status`. If that is a failure, it is also the model's.
  absl::Status OrGiveUp(const absl::Status& status);
  absl::Status CheckDevice();
  void SendHeldEdit();
  // Waits until the weights of these buckets have come at least as far as `least`.
  absl::Status AwaitWeights(int first_bucket, int end_bucket, Weights least);
  // Reads messages until `done`. The first gives up when the model fails.
  absl::Status Await(const std::function<bool()>& done, const Deadline& deadline);
  absl::Status ReceiveUntil(const std::function<bool()>& done, const Deadline& deadline);
  // The same, for a peer. `patience` counts from when the trainer's own work has reached `fence`.
  absl::Status ReceiveWithin(absl::Duration patience, int fence, const std::function<bool()>& done);
  void Take(v1::WorkerMessage message);
  void TakeAnswer(v1::WorkerMessage message);
  void End(const absl::Status& status, bool for_good);

  const std::shared_ptr<Connection> connection_;
  const Plan& plan_;
  const uint64_t handle_;
  const std::shared_ptr<Connection::Inbox> inbox_;
  std::shared_ptr<TrainerArena> arena_;
  bool opened_ = false;
  std::optional<v1::Edit> held_edit_;
  absl::Status failure_;
  bool ended_ = false;        // The worker has said so, and from then on answers only reads.
  bool interrupted_ = false;  // It answers nothing until Resume.
  bool cut_off_ = false;      // It has failed for good since, and so never will.
  bool pausing_ = false;      // It has announced that, and will still answer a save first.
  bool just_kept_ = false;    // That was for Keep.
  bool resuming_ = false;
  bool deferred_ = false;
  bool changing_ =
      false;  // The step that was last asked for may change weights, and has no answer.
  std::optional<v1::WorkerMessage> answer_;
  bool stepping_ = false;  // The worker may begin an update at any moment.
  // How many buckets have been reduced, are on the worker's stream, and are awaited on the
  // trainer's.
  uint64_t reduced_ = 0;
  uint64_t queued_ = 0;
  uint64_t followed_ = 0;
  int last_gradient_fence_ = Plan::kStepFence;
  std::optional<bool> round_begun_;
  bool worker_is_held_up_ = false;  // In this step, by a peer that may be waiting for this trainer.
  std::vector<Weights> weights_;    // By bucket.
  ShardVersion version_{};          // How many steps have been answered.
  std::vector<std::optional<absl::Status>> fetches_;  // By slot. Nothing while one is under way.
  // By slot: whether the trainer's stream has yet to wait for its fetch.
  std::vector<bool> fetches_queued_;
  int unanswered_reads_ = 0;
  v1::Values values_;
  TrackedState sent_;
  TrackedState received_;
  std::map<uint64_t, std::optional<v1::Saved>> saves_;
};

}  // namespace shardkeep
