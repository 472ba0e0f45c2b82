// A job in one thread, with a seeded schedule in place of time and network. The coordinator is the
// real JobState, and each worker has the real Committer and ShardLifecycle. Only the tensors are
// made up: a copy of a shard is the list of the gradients that have been applied to it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "server/job_state.h"
#include "tests/support/draw.h"
#include "worker/protocol/committer.h"
#include "worker/protocol/shard_lifecycle.h"

namespace shardkeep::simulation {

// Identifies a gradient. Each attempt at a step has its own.
using Gradient = uint64_t;

struct Copy {
  int member;
  std::vector<Gradient> applied;
  Gradient gradient = 0;  // The buffer, which holds the last one until it is dropped.
  bool prepared = false;
};

class World;

struct Shards final : ShardLifecycle::State {
  explicit Shards(World& owner) : world(owner) {}
  bool Ready() const override;
  absl::Status Apply() override;
  void Drop() override;

  World& world;
  int members = 0;
  std::vector<Copy> copies;  // Its own, and then any twin shard.
};

// One incarnation of a worker.
class Process : public std::enable_shared_from_this<Process> {
 public:
  Process(World& world, int rank, uint64_t incarnation);

  // Joins the first generation, which has no twins yet.
  void Begin(const v1::ModelRef& model, int members);
  // Does the next thing that it can.
  void Act();
  void Heartbeat();
  // Ends the generation, as for a collective that has failed.
  void Halt(bool planned = false);

  v1::Caller caller() const;
  bool running() const { return running_; }
  // Null unless it has the shard, and has settled in the generation.
  const Copy* Find(int members, int member, uint64_t generation) const;
  const Shards& shards() const { return static_cast<const Shards&>(*lifecycle_.current()); }

  const int rank;
  bool dead = false;
  bool paused = false;
  bool evicted = false;

 private:
  using Handler = std::function<void(Process&)>;

  void SendTo(int place, const Handler& handler);
  std::vector<int> Children() const;
  void Step();
  void Vote();
  void Learn(const v1::Decision& decision, const std::shared_ptr<Committer>& committer);

  void Ask();
  void Follow(const v1::RecoverResponse& response);
  void Fill();
  void Run(const v1::Layout& layout);

  World& world_;
  const uint64_t incarnation_;
  ShardLifecycle lifecycle_;

  v1::Layout layout_;
  int place_ = 0;
  bool running_ = false;
  std::shared_ptr<Committer> committer_;
  enum class Stage { kIdle, kPrepared, kCast, kSent } stage_ = Stage::kIdle;
  std::map<Gradient, bool> replicated_;  // Those that have come for the twin shard.
  Gradient gradient_ = 0;

  v1::RecoverRequest request_;
  bool asking_ = false;
  std::optional<v1::Keeping> to_fill_;
  uint64_t settled_in_ = 0;
};

class World {
 public:
  struct Outcome {
    int faults = 0;
    bool lost_two_copies = false;  // Of one shard, which ends the job.
    uint64_t generations = 0;
  };

  explicit World(uint64_t seed);
  // Throws if a step is lost or applied twice, or if the job does not go on after its faults.
  Outcome Run();

  // For the processes.
  void Post(const std::shared_ptr<Process>& to, std::function<void()> delivery);
  std::shared_ptr<Process> At(const v1::Layout::Holder& holder) const;
  // Checks the steps that a copy has applied, which a trainer or a checkpoint may have seen.
  void Report(const std::vector<Gradient>& applied);
  bool wants_steps() const { return log_.size() < target_; }

  Draw draw;
  const int fan_out;
  std::optional<JobState> state;

 private:
  struct Message {
    std::shared_ptr<Process> to;  // Null for the coordinator.
    std::function<void()> delivery;
  };

  void Open(int members);
  int Launch();
  void Start(int rank);
  void Turn();
  void Deliver();
  void PassTime();
  void Supervise(int rank);
  void InjectFault();
  bool Ended();
  bool Finished() const;

  std::vector<std::shared_ptr<Process>> processes_;  // By rank: the latest.
  std::map<uint64_t, std::shared_ptr<Process>> by_incarnation_;
  std::vector<Message> messages_;
  std::vector<Gradient> log_;
  size_t target_ = 1;
  v1::Layout last_layout_;
  Outcome outcome_;
};

void Require(bool kept, const char* rule);

}  // namespace shardkeep::simulation
