// A job in one thread, with a seeded schedule in place of time and network. The coordinator is the
// real JobState, and each member runs the real machines of its worker, attachment and trainer.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "server/job_state.h"
#include "tests/simulation/process.h"
#include "tests/support/draw.h"

namespace shardkeep::simulation {

inline constexpr absl::Duration kLease = absl::Seconds(10);
inline constexpr absl::Duration kTimeout = absl::Seconds(80);

class World {
 public:
  enum class End { kFinished, kSaved, kLost };
  struct Outcome {
    End end = End::kFinished;
    uint64_t generations = 0;
  };

  explicit World(uint64_t seed);
  // Throws if a step is lost or applied twice, if the job stops without need or without saving, or
  // if it does not go on after its faults.
  Outcome Run();

  // The rest is for the processes.
  void Post(const std::shared_ptr<Process>& to, std::function<void()> delivery);
  std::shared_ptr<Process> At(const v1::Layout::Holder& holder) const;
  // Makes a call to the coordinator, whose database may be lost, or whose disk may be failing.
  template <typename Request>
  auto Call(const Request& request) -> decltype(std::declval<JobState&>().Apply(request)) {
    if (!state_) return absl::NotFoundError("there is no such job.");
    auto response = state_->Apply(request);
    NoteLayout();
    if (disk_failure_ > absl::ZeroDuration()) return absl::InternalError("the disk is full.");
    return response;
  }
  const v1::Job& record() const { return state_ ? state_->record() : v1::Job::default_instance(); }
  // Checks the commits that a copy has applied, which a trainer or a checkpoint may have seen.
  void OnApplied(const Commits& applied);
  // Does what `leader` can towards saving with its peers.
  void Rescue(Process& leader);
  bool wants_steps() const { return log_.size() < target_; }
  bool change_wanted() const;
  bool any_hangs() const;

  Draw draw;
  const int fan_out;

 private:
  struct Message {
    std::shared_ptr<Process> to;  // Null for the coordinator.
    std::function<void()> delivery;
  };

  void Open(int members);
  absl::StatusOr<int> Launch();
  std::shared_ptr<Process> Register(int rank);
  void Start(int rank);
  void Turn();
  void Deliver();
  absl::StatusOr<v1::HeartbeatResponse> Renew(const Process& process);
  void PassTime();
  void Supervise(int rank);
  void NoteLayout();
  bool Ended();
  bool Finished() const;

  // These are in faults.cc.
  void InjectFault();
  void HarmMember(Process& process);
  void HarmCoordinator(Process& process);
  void ChangeMembers(const Process& process);
  // Whether a shard has no copy left, and a process that died or froze had one of them.
  bool LostByFaults() const;
  bool has_lost_a_member() const { return !struck_.empty() || !released_.empty(); }

  std::optional<JobState> state_;  // Empty if the coordinator has lost its database.
  std::optional<v1::Job> backup_;  // An earlier record, with which the coordinator may come back.
  absl::Duration disk_failure_;    // For how much longer the coordinator cannot store anything.
  std::vector<std::shared_ptr<Process>> processes_;  // By rank: the latest.
  std::map<uint64_t, std::shared_ptr<Process>> by_incarnation_;
  std::vector<Message> messages_;
  std::set<const Process*> struck_;    // Those that have been killed or frozen.
  std::set<const Process*> released_;  // Those that the coordinator has gone on without.

  Commits log_;  // All that have been applied anywhere.
  size_t target_ = 1;
  v1::Layout layout_;            // The last that has been stored.
  std::optional<size_t> saved_;  // The commits in the best checkpoint.
  bool may_stop_ = false;        // Something has happened that a job need not outlive.
  bool needs_all_ = false;       // The same, if it has also lost a member.
  bool forgotten_ = false;       // Launchers no longer trust the coordinator.
  Outcome outcome_;
};

}  // namespace shardkeep::simulation
