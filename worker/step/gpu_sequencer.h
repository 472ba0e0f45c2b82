#pragma once

#include <array>

#include "worker/step/sequencer.h"

namespace shardkeep {

// A collective spins on a GPU until all members have launched it, and meanwhile a free or a first
// launch in the same process blocks. So none is launched unless all members are known to follow:
// they meet on the host first, at a barrier that a member can give up without a trace.
//
// One meeting covers a whole round. In a steady step, which is like the one before it on every
// member, one also covers all gathers up to the next round. In other steps each gather has its own.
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
  bool waits_on_stream() const override { return steady_ && embedded_ && even_steps_owed_ == 0; }
  void Review(SyncHeader& own) const override;
  void BeginStep(const GatherSchedule::Gathers& agreed, SyncHeader& totals) override;

 private:
  // Sums `own` over all members. Nothing if the deadline passes first, and without one it fails at
  // the job's timeout.
  absl::StatusOr<std::optional<SyncHeader>> Sum(SyncHeader own,
                                                const std::optional<Deadline>& deadline);
  // The same, again and again, until nobody wants weights or is away. It gathers what is wanted.
  absl::StatusOr<std::optional<SyncHeader>> SumWhenAllAreReady(
      const SyncHeader& own, const std::optional<Deadline>& deadline);
  // Meets the others for a gather. Nothing if they do not come, or cannot gather now.
  absl::StatusOr<std::optional<SyncHeader>> SyncForFetch(const v1::Fetch& fetch);
  // Gathers what the members want. `fetch` is this one's wish, if it has one.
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
  bool embedded_ = false;   // All workers are.
  bool following_ = false;  // Gathers are taken from the schedule, with no meeting of their own.
  bool in_round_ = false;
  // How many steps must pass in which all members have gradients for the same tensors, before a
  // stream may wait for a collective. That wait cannot be given up.
  int even_steps_owed_ = 0;

  bool joined_empty_ = false;  // In this step, this member has joined a round without gradients.
  // How many gathers it has given up since it last met the others: for training, and for other
  // reads.
  std::array<unsigned, 2> given_up_{};
};

}  // namespace shardkeep
