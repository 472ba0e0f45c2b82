#include "worker/protocol/rescue_plan.h"

#include <algorithm>
#include <set>

namespace shardkeep {
namespace {

constexpr int kNoWriter = -1;

const v1::Holdings::Shards* ShardsIn(const v1::Holdings& holdings, uint64_t generation) {
  const auto found =
      std::ranges::find(holdings.layouts(), generation, &v1::Holdings::Shards::generation);
  return found == holdings.layouts().end() ? nullptr : &*found;
}

// An owner writes its own shard if it can, and otherwise its twin does.
std::vector<int> ChooseWriters(const std::map<int, v1::Holdings>& all, uint64_t generation,
                               int size, uint64_t commit) {
  std::vector<int> writers(size, kNoWriter);
  for (const auto& [rank, holdings] : all) {
    const v1::Holdings::Shards* const shards = ShardsIn(holdings, generation);
    const bool reaches =
        holdings.applied() == commit || (holdings.prepared() && holdings.applied() + 1 == commit);
    if (shards == nullptr || !reaches) continue;
    for (const int place : shards->places()) {
      if (place < 0 || place >= size) continue;
      if (place == shards->places(0) || writers[place] == kNoWriter) writers[place] = rank;
    }
  }
  return writers;
}

}  // namespace

std::optional<RescuePlan> PlanRescue(const std::map<uint64_t, int>& sizes,
                                     const std::map<int, v1::Holdings>& holdings) {
  // A commit that is prepared may not have been decided, so only those that were seen count.
  std::set<std::pair<uint64_t, uint64_t>, std::greater<>> choices;  // Of a commit and a layout.
  for (const auto& [rank, held] : holdings) {
    for (const v1::Holdings::Shards& shards : held.layouts()) {
      if (!sizes.contains(shards.generation())) continue;
      choices.emplace(held.seen(), shards.generation());
      choices.emplace(held.applied(), shards.generation());
    }
  }
  for (const auto& [commit, generation] : choices) {
    std::vector<int> writers = ChooseWriters(holdings, generation, sizes.at(generation), commit);
    if (std::ranges::count(writers, kNoWriter) > 0) continue;
    return RescuePlan{generation, CommitId{commit}, std::move(writers)};
  }
  return std::nullopt;
}

}  // namespace shardkeep
