#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "client/connection.h"
#include "client/gradient_scheduler.h"
#include "client/trainer_arena.h"

namespace shardkeep {

// One model's conversation with the worker: what has been asked, and what is known to be done.
// Messages are read only during calls. Not thread-safe.
class ModelChannel final : public GradientScheduler::Worker {
 public:
  ModelChannel(std::shared_ptr<Connection> connection, int buckets);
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

  // Why the model cannot go on, as far as is known.
  const absl::Status& failure() const { return failure_; }

 private:
  enum class Weights { kInFlight, kQueued, kFollowed, kWhole };

  void Send(v1::TrainerMessage message);
  void SendHeldEdit();
  // Waits until the weights of these buckets have come at least as far as `least`.
  absl::Status AwaitWeights(int first_bucket, int end_bucket, Weights least);
  // Reads messages until `done`.
  absl::Status Await(const std::function<bool()>& done, const Deadline& deadline);
  void Take(v1::WorkerMessage message);

  const std::shared_ptr<Connection> connection_;
  const uint64_t handle_;
  const std::shared_ptr<Connection::Inbox> inbox_;
  std::shared_ptr<TrainerArena> arena_;
  bool opened_ = false;
  std::optional<v1::Edit> held_edit_;
  absl::Status failure_;
  std::optional<v1::WorkerMessage> answer_;
  bool stepping_ = false;  // The worker may begin an update at any moment.
  uint64_t reduced_ = 0;
  std::vector<Weights> weights_;  // By bucket.
};

}  // namespace shardkeep
