#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "client/internal/connection.h"
#include "client/internal/fetch_scheduler.h"
#include "client/internal/gradient_scheduler.h"
#include "client/internal/trainer_arena.h"
#include "client/internal/trainer_machine.h"
#include "common/base/ids.h"
#include "common/sharding/tracked_state.h"

namespace shardkeep {

// Sends one model's requests to the worker, and records what the worker's messages say has been
// done. It drives the model's TrainerMachine, and reads messages only during calls. Not
// thread-safe.
class ModelChannel final : public GradientScheduler::Worker, public FetchScheduler::Worker {
 public:
  // How far a bucket's broadcast has come. On a GPU it is queued once it is on the worker's stream,
  // and followed once the trainer's stream waits for it.
  enum class Weights { kInFlight, kQueued, kFollowed, kWhole };

  ModelChannel(std::shared_ptr<Connection> connection, const Plan& plan);
  ~ModelChannel() override { Close(absl::OkStatus()); }

  // Tells the worker that this trainer leaves the model, because of `cause` if that is an error.
  void Close(const absl::Status& cause);
  // The worker withdraws what it shares when a model fails. Given such a `symptom`, this waits a
  // lease for the worker to say why, and otherwise returns the symptom.
  absl::Status RootCause(const absl::Status& symptom);

  // Call it before any gradient or step, and again after Resume, which may have changed the plan.
  void Attach(std::shared_ptr<TrainerArena> arena, ShardVersion version);

  // Sends a request and waits for its answer.
  absl::StatusOr<v1::WorkerMessage> Ask(v1::TrainerMessage request);
  // These two send a request that the machine must allow. AwaitAnswer follows them, or for a
  // deferred step Conclude.
  absl::Status PostStep(TrainerMachine::Step event, v1::Step step);
  absl::Status PostKeep(v1::Keep keep);
  absl::StatusOr<v1::WorkerMessage> AwaitAnswer();
  absl::StatusOr<v1::WorkerMessage> Conclude(bool early);
  // The edit is held back until another message is sent, so that equal edits can be merged.
  void Edit(const v1::Edit& edit);

  void Write(std::vector<AccumulateTask> tasks) override { arena_->Write(std::move(tasks)); }
  void Cast(std::vector<CastTask> tasks) override { arena_->Cast(std::move(tasks)); }
  absl::StatusOr<Gradient> Spill(const Gradient& gradient, int64_t bytes) override;
  absl::StatusOr<bool> BeginRound(const v1::BeginRound& round) override;
  absl::Status Issue(int bucket, std::optional<int> slot, const std::vector<int>& tensors) override;
  absl::StatusOr<bool> AwaitReduced(uint64_t count, absl::Duration timeout) override;
  // Waits until an embedded worker has launched what this trainer has asked of it. Its collectives
  // and the trainer's own are then in the program's order, which is the same on all ranks.
  absl::Status AwaitLaunches();

  // Waits until these buckets have come as far as `least`. A failed model may still do so.
  absl::Status AwaitWeights(int first_bucket, int end_bucket, Weights least = Weights::kWhole);
  // Makes `stream`, or by default the model's own, wait for the weights of these buckets. The host
  // waits only until their broadcast is queued.
  absl::Status FollowWeights(int first_bucket, int end_bucket, std::optional<void*> stream);
  // Returns whether all weights have arrived, without waiting.
  bool WeightsAreWhole();

  // These three also work after the model has failed.
  absl::Status Fetch(int bucket, int slot, FetchScheduler::Mode mode) override;
  absl::StatusOr<std::optional<absl::Status>> AwaitFetch(int slot, absl::Duration timeout) override;
  absl::StatusOr<v1::Values> Read(v1::Read read);
  // Sends a write, which takes effect at the next step.
  void Change(v1::Write write);
  // If the wait for a step was interrupted, waits for its answer, which settles the shard version.
  absl::Status AwaitStep();

  absl::Status Track(absl::string_view state);
  // The tracked state that the worker sent ahead of its last answer to Resume or Load.
  const TrackedState& received() const { return received_; }
  // Waits for the Saved message with this id, and forgets it. Returns nothing if `timeout` passes.
  absl::StatusOr<std::optional<v1::Saved>> AwaitSave(uint64_t id, absl::Duration timeout);
  void ExpectSave(uint64_t id) { saves_[id]; }

  // Waits until the worker reports an interruption, or a permanent failure.
  absl::Status AwaitInterruption();
  // With `keep_edits`, the arena's weights stay as they are if they are whole.
  absl::StatusOr<v1::Resumed> Resume(bool keep_edits);
  // Whether the last Resume found the weights whole and current, and so asked to keep them.
  bool resumed_with_weights() const { return last_resume_.has_weights; }
  void Restore() { Dispatch(TrainerMachine::Restore{}); }

  const TrainerMachine& machine() const { return machine_; }
  // Why the model cannot go on, as far as the messages read so far tell.
  const absl::Status& failure() const { return failure_; }

 private:
  using Link = TrainerMachine::Link;

  // Whether the worker has reported a failure, after which it answers reads at most.
  bool has_ended() const { return machine_.link() != Link::kAttached; }
  // Whether the worker ignores this trainer. The arena may then mix several steps' weights.
  bool is_ignored() const { return has_ended() && machine_.link() != Link::kFailed; }
  bool all_whole() const {
    return std::ranges::count(weights_, Weights::kWhole) == std::ssize(weights_);
  }
  // Checks a request, and orders it behind the trainer's work on the device.
  absl::Status Prepare(const v1::TrainerMessage& request);
  absl::Status Post(const TrainerMachine::Event& event, v1::TrainerMessage request);
  // Gives the machine an event, carries out its actions, and returns whether there were any.
  // `request` has what a step or a Keep carries beside the machine's part.
  bool Dispatch(const TrainerMachine::Event& event, v1::TrainerMessage request = {});
  void Perform(TrainerMachine::SendStep step, v1::TrainerMessage& request);
  void Perform(TrainerMachine::SendConclude conclude, v1::TrainerMessage& request);
  void Perform(TrainerMachine::SendKeep, v1::TrainerMessage& request);
  void Perform(TrainerMachine::SendResume resume, v1::TrainerMessage& request);
  void Perform(TrainerMachine::AbandonSaves, v1::TrainerMessage& request);
  void Send(v1::TrainerMessage message);
  // Returns `status`, and fails the model if it is an error.
  absl::Status FailOnError(const absl::Status& status);
  absl::Status CheckDevice();
  absl::Status ExplainRead(const absl::Status& outcome);
  void SendHeldEdit();
  // These two read messages until `done` returns true. Await also returns when the model fails.
  absl::Status Await(const std::function<bool()>& done, const Deadline& deadline);
  absl::Status ReceiveUntil(const std::function<bool()>& done, const Deadline& deadline);
  // Like ReceiveUntil, when a peer may be late. `timeout` starts once the trainer's own work on the
  // GPU has reached `fence`.
  absl::Status ReceiveWithin(absl::Duration timeout, int fence, const std::function<bool()>& done);
  void Handle(v1::WorkerMessage message);
  void HandleAnswer(v1::WorkerMessage message);
  void HandleResumed(v1::WorkerMessage message);
  void Fail(const absl::Status& status);

  const std::shared_ptr<Connection> connection_;
  const Plan& plan_;
  const uint64_t handle_;
  const std::shared_ptr<Connection::Inbox> inbox_;
  std::shared_ptr<TrainerArena> arena_;
  bool opened_ = false;
  std::optional<v1::Edit> held_edit_;
  absl::Status failure_;
  TrainerMachine machine_;
  TrainerMachine::SendResume last_resume_{};
  std::optional<v1::WorkerMessage> answer_;
  // These count the buckets whose reduction is done, is queued on the worker's stream, and is
  // awaited by the trainer's stream.
  uint64_t reduced_ = 0;
  uint64_t queued_ = 0;
  uint64_t followed_ = 0;
  int last_gradient_fence_ = Plan::kStepFence;
  std::optional<bool> round_begun_;
  // In this step the worker has waited too long for a peer, which may be waiting for this trainer.
  bool worker_is_held_up_ = false;
  std::vector<Weights> weights_;                      // By bucket.
  ShardVersion version_{};                            // How many steps have been answered.
  std::vector<std::optional<absl::Status>> fetches_;  // By slot, and empty during a fetch.
  // By slot: whether the trainer's stream has yet to wait for its fetch.
  std::vector<bool> fetches_queued_;
  int unanswered_reads_ = 0;
  v1::Values values_;
  TrackedState sent_;
  TrackedState received_;
  std::map<uint64_t, std::optional<v1::Saved>> saves_;
};

}  // namespace shardkeep
