#include "common/sharding/layout.h"

#include <algorithm>
#include <map>

#include "common/sharding/wire.h"

namespace shardkeep {

std::vector<int> RanksOf(const v1::Layout& layout) {
  std::vector<int> ranks;
  for (const v1::Layout::Holder& holder : layout.holders()) ranks.push_back(holder.rank());
  return ranks;
}

std::optional<int> PlaceOf(const v1::Layout& layout, int rank) {
  for (int place = 0; place < layout.holders_size(); ++place) {
    if (layout.holders(place).rank() == rank) return place;
  }
  return std::nullopt;
}

std::optional<int> TwinOf(const v1::Layout& layout, int place) {
  for (int twin = 0; twin < layout.holders_size(); ++twin) {
    if (layout.holders(twin).has_twin_of() && layout.holders(twin).twin_of() == place) return twin;
  }
  return std::nullopt;
}

bool Holds(const v1::Job& job, const v1::Layout::Holder& holder) {
  const v1::Member& member = job.members(holder.rank());
  return holder.incarnation() != 0 && HasWorker(member) &&
         member.incarnation() == holder.incarnation();
}

std::optional<int> FindLostShard(const v1::Job& job, const std::set<int>& without) {
  const v1::Layout& layout = job.keeping().layout();
  std::vector<bool> held(layout.holders_size());
  for (int place = 0; place < layout.holders_size(); ++place) {
    const v1::Layout::Holder& holder = layout.holders(place);
    if (!Holds(job, holder) || without.contains(holder.rank())) continue;
    held[place] = true;
    if (holder.has_twin_of()) held.at(holder.twin_of()) = true;
  }
  const auto lost = std::find(held.begin(), held.end(), false);
  return lost == held.end() ? std::nullopt : std::optional<int>(lost - held.begin());
}

std::vector<int> RosterOf(const v1::Job& job) {
  if (job.has_keeping()) return RanksOf(job.keeping().layout());
  if (job.groups().empty()) return {};
  return {job.groups(0).ranks().begin(), job.groups(0).ranks().end()};
}

bool HasFinished(const v1::Job& job) {
  return std::ranges::all_of(job.members(), [](const v1::Member& member) {
    return member.finished() || member.roster_state() != v1::ROSTER_STATE_ACTIVE;
  });
}

std::vector<int> ChooseTwins(std::span<const std::string> domains) {
  std::map<std::string, std::vector<int>> by_domain;
  for (int place = 0; place < std::ssize(domains); ++place) {
    by_domain[domains[place]].push_back(place);
  }
  // Put the members in a ring, domain by domain. A step as long as the largest domain then leads
  // out of every domain.
  std::vector<int> ring;
  size_t largest = 0;
  for (const auto& [domain, places] : by_domain) {
    ring.insert(ring.end(), places.begin(), places.end());
    largest = std::max(largest, places.size());
  }
  const size_t stride = by_domain.size() == 1 ? 1 : largest;
  std::vector<int> twin_of(ring.size());
  for (size_t i = 0; i < ring.size(); ++i) twin_of[ring[i]] = ring[(i + stride) % ring.size()];
  return twin_of;
}

}  // namespace shardkeep
