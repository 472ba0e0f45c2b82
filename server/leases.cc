#include "server/leases.h"

#include "common/sharding/wire.h"

namespace shardkeep {

void Leases::Renew(int rank, absl::Duration allowance) { clocks_[rank] = {.silence = -allowance}; }

void Leases::Vouch(int rank) {
  clocks_[rank] = {.silence = std::min(clocks_[rank].silence, UntilProbed())};
}

void Leases::Advance(absl::Duration elapsed) {
  std::vector<int> heard;
  std::vector<int> unheard;
  for (const v1::Member& member : job_.members()) {
    Clock& clock = clocks_[member.rank()];
    clock.silence += elapsed;
    clock.absence += elapsed;
    if (!HasWorker(member) || !member.has_worker()) continue;
    (clock.silence < UntilProbed() ? heard : unheard).push_back(member.rank());
  }
  assignments_.clear();
  for (size_t i = 0; i < unheard.size() && !heard.empty(); ++i) {
    assignments_.emplace(heard[i % heard.size()], unheard[i]);
  }
}

void Leases::Hold() {
  for (auto& [rank, clock] : clocks_) clock.silence = std::min(clock.silence, lease_ / 2);
}

void Leases::AddProbes(int prober, v1::JobView& view) const {
  for (auto [at, end] = assignments_.equal_range(prober); at != end; ++at) {
    const v1::Member& member = job_.members(at->second);
    v1::Probe& probe = *view.add_probes();
    probe.set_rank(member.rank());
    probe.set_incarnation(member.incarnation());
    probe.set_address(member.worker().peer_address());
  }
}

std::set<int> Leases::SilentFor(absl::Duration least) const {
  std::set<int> ranks;
  for (const auto& [rank, clock] : clocks_) {
    if (clock.silence >= least && HasWorker(job_.members(rank))) ranks.insert(rank);
  }
  return ranks;
}

}  // namespace shardkeep
