#include "common/sharding/transfer_plan.h"

#include <algorithm>

namespace shardkeep {
namespace {

// One piece of a distribution. It is the sum of its terms, each of which has replicas.
struct Holders {
  Box box;
  std::vector<std::vector<int>> terms;
};

std::vector<Holders> HoldersOf(const Distribution& distribution,
                               const std::vector<int64_t>& shape) {
  std::vector<Holders> pieces(distribution.CountOf(Spread::Kind::kShard));
  for (int place = 0; place < std::ssize(distribution.ranks); ++place) {
    Holders& piece = pieces[distribution.IndexAmong(Spread::Kind::kShard, place)];
    piece.box = distribution.PieceAt(place, shape);
    piece.terms.resize(distribution.CountOf(Spread::Kind::kPartial));
    piece.terms[distribution.IndexAmong(Spread::Kind::kPartial, place)].push_back(
        distribution.ranks[place]);
  }
  return pieces;
}

// One term of a source's piece, as far as it lies in a target's.
struct Supply {
  Box box;
  const std::vector<int>* holders;
};

// Any term of the target may take a supply. This picks the one whose ranks hold most of it already.
size_t BestTerm(const Holders& target, const std::vector<int>& holders) {
  const auto held = [&](const std::vector<int>& replicas) {
    return std::ranges::count_if(replicas,
                                 [&](int rank) { return std::ranges::count(holders, rank) > 0; });
  };
  return std::ranges::max_element(target.terms, {}, held) - target.terms.begin();
}

void AddMove(std::vector<TransferPlan::Move>& moves, int from, int to, const Box& box) {
  if (box.elements() > 0) moves.push_back({from, to, box});
}

void Deliver(TransferPlan& plan, const Supply& supply, const Box& wanted, int to) {
  const std::vector<int>& holders = *supply.holders;
  const int from = std::ranges::count(holders, to) > 0 ? to : holders[to % holders.size()];
  AddMove(plan.deliveries, from, to, supply.box.Intersect(wanted));
}

// A scalar cannot be cut, so the first replica takes all of it.
Box ShareOf(const Box& box, int replica, int replicas) {
  const auto longest = std::ranges::max_element(box.shape) - box.shape.begin();
  return box.shape.empty() ? box : box.Cut(static_cast<int>(longest), replica, replicas);
}

void PlanTerm(TransferPlan& plan, const Box& box, const std::vector<int>& replicas,
              const std::vector<Supply>& supplies) {
  // The terms of one piece follow one another.
  const bool sums = std::ranges::adjacent_find(supplies, {}, &Supply::box) != supplies.end();
  const int count = static_cast<int>(replicas.size());
  for (int replica = 0; replica < (sums && box.shape.empty() ? 1 : count); ++replica) {
    const Box share = sums ? ShareOf(box, replica, count) : box;
    for (const Supply& supply : supplies) Deliver(plan, supply, share, replicas[replica]);
    if (!sums) continue;
    plan.adders.insert(replicas[replica]);
    for (const int other : replicas) {
      if (other != replicas[replica]) AddMove(plan.relays, replicas[replica], other, share);
    }
  }
}

}  // namespace

TransferPlan TransferPlan::Make(const std::vector<int64_t>& shape, const Distribution& source,
                                const Distribution& target) {
  TransferPlan plan;
  const std::vector<Holders> sources = HoldersOf(source, shape);
  for (const Holders& piece : HoldersOf(target, shape)) {
    std::vector<std::vector<Supply>> supplies(piece.terms.size());
    for (const Holders& other : sources) {
      const Box common = piece.box.Intersect(other.box);
      if (common.elements() == 0) continue;
      for (const std::vector<int>& holders : other.terms) {
        supplies[BestTerm(piece, holders)].push_back({common, &holders});
      }
    }
    for (size_t term = 0; term < supplies.size(); ++term) {
      PlanTerm(plan, piece.box, piece.terms[term], supplies[term]);
    }
  }
  return plan;
}

}  // namespace shardkeep
