#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "client/connection.h"
#include "client/fetch_scheduler.h"
#include "client/gradient_scheduler.h"
#include "client/trainer_arena.h"

namespace shardkeep {

// One model's conversation with the worker: what has been asked, and what is known to be done.
// Messages are read only during calls. Not thread-safe.
class ModelChannel final : public GradientScheduler::Worker, public FetchScheduler::Worker {
 public:
  ModelChannel(std::shared_ptr<Connection> connection, const Plan& plan);
  // Leaves the model.
  ~ModelChannel() override;

  // Before any gradient or step.
  void Attach(std::shared_ptr<TrainerArena> arena) { arena_ = std::move(arena); }

  // Sends a request and waits for its answer.
  absl::StatusOr<v1::WorkerMessage> Ask(v1::TrainerMessage request);
  // Held back, and merged with like edits, until something else is sent.
  void Edit(const v1::Edit& edit);

  void Write(std::vector<AccumulateTask> tasks) override { arena_->Write(std::move(tasks)); }
  void BeginRound(const std::vector<int>& buckets) override;
  void Issue(int bucket, std::optional<int> slot, const std::vector<int>& tensors) override;
  absl::StatusOr<bool> AwaitReduced(uint64_t count, absl::Duration patience) override;
  // Waits until the weights of these buckets are whole. That can be so in a model that has failed.
  absl::Status AwaitWeights(int first_bucket, int end_bucket);
  // Waits only until the trainer's stream can be made to wait for them, and does that.
  absl::Status FollowWeights(int first_bucket, int end_bucket);

  // These three work also in a model that has failed.
  void Fetch(int bucket, int slot, bool together) override;
  absl::StatusOr<std::optional<absl::Status>> AwaitFetch(int slot,
                                                         absl::Duration patience) override;
  absl::StatusOr<v1::Values> Read(v1::Read read);
  // Takes effect at the next step.
  void Change(v1::Write write);
  // Waits for the answer to a step that was interrupted, after which the version is known.
  absl::Status AwaitStep();

  // Why the model cannot go on, as far as is known.
  const absl::Status& failure() const { return failure_; }

 private:
  enum class Weights { kInFlight, kQueued, kFollowed, kWhole };

  void Send(v1::TrainerMessage message);
  void SendHeldEdit();
  // Waits until the weights of these buckets have come at least as far as `least`.
  absl::Status AwaitWeights(int first_bucket, int end_bucket, Weights least);
  // Reads messages until `done`. The first gives up when the model fails.
  absl::Status Await(const std::function<bool()>& done, const Deadline& deadline);
  absl::Status ReceiveUntil(const std::function<bool()>& done, const Deadline& deadline);
  void Take(v1::WorkerMessage message);

  const std::shared_ptr<Connection> connection_;
  const Plan& plan_;
  const uint64_t handle_;
  const std::shared_ptr<Connection::Inbox> inbox_;
  std::shared_ptr<TrainerArena> arena_;
  bool opened_ = false;
  std::optional<v1::Edit> held_edit_;
  absl::Status failure_;
  bool ended_ = false;  // The worker has said so, and from then on answers only reads.
  std::optional<v1::WorkerMessage> answer_;
  bool stepping_ = false;  // The worker may begin an update at any moment.
  uint64_t reduced_ = 0;
  std::vector<Weights> weights_;                      // By bucket.
  uint64_t version_ = 0;                              // How many steps have been answered.
  std::vector<std::optional<absl::Status>> fetches_;  // By slot. Nothing while one is under way.
  int unanswered_reads_ = 0;
  v1::Values values_;
};

}  // namespace shardkeep
