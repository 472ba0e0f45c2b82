#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "tests/simulation/shards.h"
#include "tests/simulation/trainer.h"
#include "worker/protocol/attachment_machine.h"
#include "worker/protocol/committer.h"
#include "worker/protocol/worker_machine.h"

namespace shardkeep::simulation {

class World;

// One incarnation of a worker, with its trainer. The real machines make every decision, and this
// class only carries their messages.
class Process : public std::enable_shared_from_this<Process> {
 public:
  using State = WorkerMachine::State;

  Process(World& world, int rank, uint64_t incarnation);

  // Takes part in opening the model, and has just agreed to keep it.
  void Begin(const v1::ModelRef& model, const v1::Layout& layout);
  // Joins a model that is kept already.
  void Inherit(ModelId model);

  // Does the next thing that it can.
  void Act();
  v1::HeartbeatRequest Heartbeat() const;
  void OnHeartbeat(const absl::StatusOr<v1::HeartbeatResponse>& response);
  // Counts time in which the coordinator cannot answer. Returns whether it has given up.
  bool Wait(absl::Duration time);
  void Handle(const WorkerMachine::Event& event);
  void StartTrainer();
  void CrashTrainer(bool final = false);

  v1::Caller caller() const;
  State state() const { return machine_->state(); }
  const std::string& stop_reason() const { return machine_->stop_reason(); }
  // Whether it has not died or let go of the model.
  bool in_service() const { return !dead && state() != State::kEnded; }
  bool has_trainer() const { return trainer_.has_value(); }
  // Null unless it has the shard, and has settled in the generation.
  const Copy* Find(int members, int member, uint64_t generation) const;
  Shards& shards() const { return static_cast<Shards&>(*lifecycle.current()); }

  const int rank;
  ShardLifecycle lifecycle{rank};
  bool dead = false;
  bool paused = false;
  bool hangs = false;      // Its trainer does.
  bool misfit = false;     // Its trainer fails as soon as it has the job's state.
  absl::Duration cut_off;  // For how much longer it cannot reach the coordinator.

 private:
  using Handler = std::function<void(Process&)>;
  using Attachment = AttachmentMachine;
  enum class Stage { kIdle, kDeferred, kPrepared, kCast, kSent };

  void MakeMachine(ModelId model);
  std::shared_ptr<Shards> NewShards(const v1::Layout& layout, Copy copy) const;
  void Halt(bool planned = false);

  void RunTrainer();
  Attachment::Action Tell(Attachment::Event event);
  void Reply(const TrainerMachine::Event& reply,
             Attachment::Event kind = Attachment::Event::kReply);
  void Serve(const Trainer::Request& request);

  void SendTo(int place, const Handler& handler);
  std::vector<int> Children(int size) const;
  Attempt NextAttempt() const;
  void Step();
  void Vote();
  void Learn(const v1::Decision& decision, const std::shared_ptr<Committer>& committer);

  void Ask();
  void Fetch();

  World& world_;
  const uint64_t incarnation_;
  ModelId model_{};
  std::optional<WorkerMachine> machine_;
  Attachment attachment_;
  std::optional<Trainer> trainer_;
  bool trainer_is_slow_ = false;  // It does nothing until the next generation runs.
  Trainer::Request awaited_;
  std::deque<Trainer::Request> requests_;  // Those that the present generation has yet to serve.

  int place_ = 0;
  std::shared_ptr<Committer> committer_;
  Stage stage_ = Stage::kIdle;
  std::vector<Attempt> replicated_;  // Those that have come for the twin shard.

  uint64_t events_ = 0;           // Each makes an earlier call to the coordinator pointless.
  std::optional<uint64_t> call_;  // `events_` when the call that is under way began.
  absl::Duration waited_;
  uint64_t settled_in_ = 0;
};

}  // namespace shardkeep::simulation
