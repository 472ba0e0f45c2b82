#include "common/sharding/division.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {
namespace {

using Places = std::vector<int>;

// Sets that can be merged. Each is known by its lowest member.
class Unions {
 public:
  explicit Unions(size_t size) : parents_(size) { std::iota(parents_.begin(), parents_.end(), 0); }

  int Find(int member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }
  void Merge(int member, const Places& others) {
    for (const int other : others) {
      const auto [low, high] = std::minmax({Find(member), Find(other)});
      parents_[high] = low;
    }
  }

 private:
  std::vector<int> parents_;
};

int IndexIn(const Places& places, int member) {
  return static_cast<int>(std::ranges::find(places, member) - places.begin());
}

// Gives keys their numbers in the order in which they come.
int NumberOf(int key, std::map<int, int>& numbers) {
  return numbers.emplace(key, numbers.size()).first->second;
}

// One kind of group, such as dp_group, as each member has given it. It holds places, not ranks.
class Relation {
 public:
  Relation(std::span<const int> ranks, const char* name) : ranks_(ranks), name_(name) {}

  absl::Status Add(std::span<const int> tied) {
    const int rank = ranks_[places_.size()];
    Places& places = places_.emplace_back();
    for (const int other : tied) {
      const auto found = std::ranges::lower_bound(ranks_, other);
      if (found == ranks_.end() || *found != other) {
        return Invalid("rank ", other, " is in rank ", rank, "'s ", name_,
                       ", but not in its step_group. Leave step_group out, or widen it.");
      }
      places.push_back(static_cast<int>(found - ranks_.begin()));
    }
    std::ranges::sort(places);
    return absl::OkStatus();
  }

  // Checks that it divides the members into groups.
  absl::Status CheckMutual() const {
    for (int member = 0; member < std::ssize(places_); ++member) {
      const Places& own = places_[member];
      if (std::ranges::count(own, member) != 1) {
        return Invalid("rank ", ranks_[member], " must be in its own ", name_, ", once.");
      }
      // It is enough that all agree with the first, and the first with all.
      for (const int other : member == own.front() ? own : Places{own.front()}) {
        if (places_[other] == own) continue;
        return Invalid("rank ", ranks_[other], " disagrees with rank ", ranks_[member], " on the ",
                       name_, ": ", Listed(other), " against ", Listed(member),
                       ". Pass the same one on all its ranks.");
      }
    }
    return absl::OkStatus();
  }

  const Places& operator[](int member) const { return places_[member]; }
  std::string Listed(int member) const {
    std::vector<int> ranks;
    for (const int place : places_[member]) ranks.push_back(ranks_[place]);
    return NameRanks(ranks);
  }

 private:
  const std::span<const int> ranks_;
  const char* const name_;
  std::vector<Places> places_;
};

// Each dp_group of a part must take the same place of every one of its shard groups.
absl::Status CheckGrid(std::span<const int> ranks, const Relation& shards, const Relation& across) {
  const auto rows = [&](int member) {
    Places firsts;
    for (const int other : across[member]) firsts.push_back(shards[other].front());
    std::ranges::sort(firsts);
    return firsts;
  };
  for (int member = 0; member < std::ssize(ranks); ++member) {
    const int first = across[member].front();
    if (shards[member].size() == shards[first].size() &&
        IndexIn(shards[member], member) == IndexIn(shards[first], first) &&
        rows(member) == rows(shards[member].front())) {
      continue;
    }
    return Invalid("rank ", ranks[member], "'s group (", shards.Listed(member), ") and dp_group (",
                   across.Listed(member), ") are not two axes of one grid. Take both from a mesh.");
  }
  return absl::OkStatus();
}

template <typename Predicate>
Places PlacesWhere(const std::vector<v1::Cell>& cells, Predicate predicate) {
  Places places;
  for (int member = 0; member < std::ssize(cells); ++member) {
    if (predicate(cells[member])) places.push_back(member);
  }
  return places;
}

}  // namespace

absl::StatusOr<Cells> Divide(std::span<const int> ranks, std::span<const v1::Ties> ties) {
  if (std::ranges::all_of(ties, [](const v1::Ties& own) { return own.ByteSizeLong() == 0; })) {
    return Cells();
  }
  Relation shards(ranks, "group");
  Relation across(ranks, "dp_group");
  Relation meshes(ranks, "parameters' mesh");
  for (size_t member = 0; member < ranks.size(); ++member) {
    const v1::Ties& own = ties[member];
    SK_RETURN_IF_ERROR(shards.Add(own.shard_group().empty() ? ranks : SpanOf(own.shard_group())));
    SK_RETURN_IF_ERROR(
        across.Add(own.dp_group().empty() ? ranks.subspan(member, 1) : SpanOf(own.dp_group())));
    SK_RETURN_IF_ERROR(meshes.Add(SpanOf(own.mesh_peers())));
  }
  SK_RETURN_IF_ERROR(shards.CheckMutual());
  SK_RETURN_IF_ERROR(across.CheckMutual());
  SK_RETURN_IF_ERROR(CheckGrid(ranks, shards, across));
  if (shards[0].size() == ranks.size()) return Cells();

  Unions parts(ranks.size());
  for (int member = 0; member < std::ssize(ranks); ++member) {
    parts.Merge(member, {shards[member].front(), across[member].front()});
  }
  Unions stages = parts;
  for (int member = 0; member < std::ssize(ranks); ++member) stages.Merge(member, meshes[member]);
  Cells cells;
  std::map<int, int> part_numbers;
  std::map<int, int> stage_numbers;
  std::map<int, std::map<int, int>> group_numbers;  // By part.
  for (int member = 0; member < std::ssize(ranks); ++member) {
    v1::Cell& cell = *cells.Add();
    cell.set_part(NumberOf(parts.Find(member), part_numbers));
    cell.set_shard_group(NumberOf(shards[member].front(), group_numbers[cell.part()]));
    cell.set_stage(NumberOf(stages.Find(member), stage_numbers));
  }
  return cells;
}

Division::Division(const Cells& cells, int size) : cells_(cells.begin(), cells.end()) {
  cells_.resize(size);
  for (int member = 0; member < size; ++member) {
    if (cells_[member].part() == parts()) leaders_.push_back(member);
  }
}

std::vector<int> Division::PartOf(int member) const {
  return PlacesWhere(cells_,
                     [&](const v1::Cell& other) { return other.part() == cell(member).part(); });
}

std::vector<int> Division::ShardGroupOf(int member) const {
  return PlacesWhere(cells_, [&](const v1::Cell& other) {
    return other.part() == cell(member).part() && other.shard_group() == cell(member).shard_group();
  });
}

int Division::SliceOf(int member) const { return IndexIn(ShardGroupOf(member), member); }

std::vector<int> Division::SameSliceOwners(int member) const {
  std::map<int, Places> groups;
  for (const int other : PartOf(member)) groups[cell(other).shard_group()].push_back(other);
  const int slice = SliceOf(member);
  Places owners;
  for (const auto& [number, group] : groups) owners.push_back(group[slice]);
  return owners;
}

void AssignTwins(std::span<const std::string> domains, const Cells& cells, v1::Layout& layout) {
  const Division division(cells, layout.holders_size());
  for (int member = 0; member < division.size(); ++member) {
    if (layout.holders(member).has_twin_of()) continue;
    const Places group = division.ShardGroupOf(member);
    if (group.size() < 2) continue;
    std::vector<std::string> own;
    for (const int place : group) own.push_back(domains[place]);
    const std::vector<int> twin_of = ChooseTwins(own);
    for (size_t i = 0; i < group.size(); ++i) {
      layout.mutable_holders(group[i])->set_twin_of(group[twin_of[i]]);
    }
  }
}

v1::Layout ShardLayoutOf(const v1::Layout& layout, const Cells& cells, int rank) {
  if (cells.empty()) return layout;
  const Places places = Division(cells, cells.size()).ShardGroupOf(*PlaceOf(layout, rank));
  v1::Layout own;
  own.set_generation(layout.generation());
  for (const int place : places) {
    v1::Layout::Holder& holder = *own.add_holders() = layout.holders(place);
    if (holder.has_twin_of()) holder.set_twin_of(IndexIn(places, holder.twin_of()));
  }
  return own;
}

}  // namespace shardkeep
