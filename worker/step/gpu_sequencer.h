#pragma once

#include <array>

#include "worker/step/sequencer.h"

namespace shardkeep {

// The Sequencer for GPUs. A collective spins on a GPU until all members have launched it, and
// meanwhile any free or first launch in the process blocks. So none is launched until all members
// are known to follow: sync rounds are held on the host, at a barrier where a member may time out.
//
// One sync round covers a whole round of reductions. In a "steady" step, which repeats the step
// before on every member, it also covers the gathers. Otherwise each gather has its own sync round.
class GpuSequencer final : public Sequencer {
 public:
  GpuSequencer(DataPlane& plane, ExitBarrier& exit_barrier, const TrainerEndpoint& trainer,
               Timeline& timeline, absl::Duration lease, absl::Duration job_timeout);

  absl::Status Fetch(const v1::TrainerMessage& request) override;
  absl::Status BeginSync() override;
  absl::StatusOr<std::optional<SyncHeader>> Sync(SyncHeader own, bool blocking) override;
  absl::Status BeforeReduction() override;
  void EndSync() override;
  absl::Status StandBy(bool postponing) override;
  absl::StatusOr<bool> RefreshWeights() override;
  bool waits_on_stream() const override { return steady_ && embedded_ && even_steps_needed_ == 0; }
  void Review(SyncHeader& own) const override;
  void BeginStep(const GatherSchedule::Gathers& agreed, SyncHeader& totals) override;

 private:
  // Sums `own` over all members. Returns nothing if the deadline passes first. Without a deadline,
  // it fails at the job's timeout.
  absl::StatusOr<std::optional<SyncHeader>> Sum(SyncHeader own,
                                                const std::optional<Deadline>& deadline);
  // Repeats Sum until nobody wants weights or is standing by, and gathers what is wanted meanwhile.
  absl::StatusOr<std::optional<SyncHeader>> SumWhenAllAreReady(
      const SyncHeader& own, const std::optional<Deadline>& deadline);
  // Holds a sync round for a gather. Returns nothing if the others do not come, or cannot gather.
  absl::StatusOr<std::optional<SyncHeader>> SyncForFetch(const v1::Fetch& fetch);
  // Gathers what the members want. `fetch` is this member's request, if it has one.
  absl::Status GatherWanted(SyncHeader& totals, const v1::Fetch* fetch = nullptr,
                            bool refreshes = false);
  // How long training waits for members that may be waiting for it elsewhere.
  absl::Duration peer_timeout() const;

  const Plan& plan_;
  Timeline& timeline_;
  const absl::Duration lease_;
  const absl::Duration job_timeout_;

  // All members agree on these.
  bool steady_ = false;     // The last step kept to its schedule, and so has this one, so far.
  bool embedded_ = false;   // All workers are in their trainers' processes.
  bool following_ = false;  // Gathers follow the schedule, without sync rounds of their own.
  bool in_round_ = false;
  // How many steps must pass in which all members have gradients for the same tensors, before a
  // stream may wait for a collective. That wait cannot be given up.
  int even_steps_needed_ = 0;

  bool joined_empty_ = false;  // In this step, this member has joined a round without gradients.
  // How many gathers have timed out since the last sync round: for training, and for other reads.
  std::array<unsigned, 2> given_up_{};
};

}  // namespace shardkeep
