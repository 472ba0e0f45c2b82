#pragma once

#include <map>
#include <set>
#include <vector>

#include "absl/time/time.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

// Counts how long each worker of a job has been silent. Silence alone does not show whether a
// worker or the coordinator is the one that is cut off, so workers that are heard are asked to
// probe those that are not. Nothing here is stored.
class Leases {
 public:
  Leases(const v1::Job& job, absl::Duration lease) : job_(job), lease_(lease) {}

  // Gives the member a whole lease, and `allowance` more.
  void Renew(int rank, absl::Duration allowance = absl::ZeroDuration());
  // Renews the lease of a member that a peer has reached. It goes on being probed.
  void Vouch(int rank);
  void Advance(absl::Duration elapsed);
  // Puts off the expiry of all leases, so that members which return together need not do so at the
  // very same moment.
  void Hold();

  // The members that have missed several heartbeats in a row.
  std::set<int> Overdue() const { return SilentFor(lease_ / 2); }
  // Those that should be given up. The rest of the lease is for telling their peers.
  std::set<int> Expired() const { return SilentFor(lease_ * 0.8); }
  // How long the member has been neither heard nor reached.
  absl::Duration AbsenceOf(int rank) const { return clocks_.at(rank).absence; }
  void AddProbes(int prober, v1::JobView& view) const;

 private:
  struct Clock {
    absl::Duration silence;  // Hold turns it back.
    absl::Duration absence;
  };

  absl::Duration UntilProbed() const { return lease_ / 4; }
  std::set<int> SilentFor(absl::Duration least) const;

  const v1::Job& job_;
  const absl::Duration lease_;
  std::map<int, Clock> clocks_;          // By rank.
  std::multimap<int, int> assignments_;  // From the rank that probes to the rank that is probed.
};

}  // namespace shardkeep
