#include "common/sharding/transfer_plan.h"

#include <map>

#include "tests/support/expect.h"
#include "tests/support/meshes.h"

namespace shardkeep {
namespace {

int64_t ElementsSent(const TransferPlan& plan) {
  int64_t sent = 0;
  for (const auto* moves : {&plan.deliveries, &plan.relays}) {
    for (const auto& [from, to, box] : *moves) sent += from == to ? 0 : box.elements();
  }
  return sent;
}

TEST(BoxTest, UnevenPiecesHaveTheSizeRoundedUp) {
  std::vector<int64_t> sizes;
  for (const int64_t length : {10, 5}) {
    for (int index = 0; index < 4; ++index)
      sizes.push_back(Box::Of({length}).Cut(0, index, 4).shape[0]);
  }
  EXPECT_EQ(sizes, (std::vector<int64_t>{3, 3, 3, 1, 2, 2, 1, 0}));
}

TEST(BoxTest, RunsAndCountsFollowTheElements) {
  for (int seed = 0; seed < 300; ++seed) {
    Draw draw(seed);
    std::vector<int64_t> whole(draw.Between(0, 3));
    Box box;
    for (int64_t& extent : whole) {
      const int length = draw.Between(1, 5);
      const int start = draw.OneIn(2) ? 0 : draw.Between(0, length - 1);
      extent = length;
      box.origin.push_back(start);
      box.shape.push_back(draw.OneIn(2) ? length - start : draw.Between(0, length - start));
    }
    const std::vector<int64_t> offsets = OffsetsOf(box, whole);
    const int begin = draw.Between(0, static_cast<int>(offsets.size()));
    std::vector<int64_t> found(offsets.begin(), offsets.begin() + begin);
    for (const Box::Run& run : box.RunsIn(Box::Of(whole), begin, box.elements())) {
      EXPECT_EQ(run.inner, found.size());
      for (int64_t i = 0; i < run.count; ++i) found.push_back(run.outer + i);
    }
    EXPECT_EQ(found, offsets);
    const int offset = draw.Between(0, 125);
    EXPECT_EQ(box.CountBefore(Box::Of(whole), offset),
              std::ranges::lower_bound(offsets, offset) - offsets.begin());
  }
}

TEST(TransferPlanTest, WithoutSumsARankGetsExactlyWhatItLacks) {
  for (int seed = 0; seed < 500; ++seed) {
    Draw draw(seed);
    std::vector<int64_t> shape(draw.Between(0, 3));
    for (int64_t& extent : shape) extent = draw.Between(0, 6);
    std::array<Distribution, 2> both;
    std::array<std::map<int, std::vector<int64_t>>, 2> held;  // By rank.
    for (int side = 0; side < 2; ++side) {
      both[side] = DrawDistribution(draw, 8, static_cast<int>(shape.size()));
      for (Spread& spread : both[side].spreads) {
        if (spread.kind == Spread::Kind::kPartial) spread = Spread::Replicate();
      }
      for (int place = 0; place < both[side].ranks.size(); ++place) {
        held[side][both[side].ranks[place]] = OffsetsOf(both[side].PieceAt(place, shape), shape);
      }
    }
    int64_t lacking = 0;
    for (const auto& [rank, wanted] : held[1]) {
      for (const int64_t at : wanted) lacking += std::ranges::count(held[0][rank], at) == 0 ? 1 : 0;
    }
    EXPECT_EQ(ElementsSent(TransferPlan::Make(shape, both[0], both[1])), lacking) << seed;
  }
}

TEST(TransferPlanTest, SumsCostWhatTheBestCollectivesDo) {
  const auto sent = [](Spread from, Spread to) {
    return ElementsSent(
        TransferPlan::Make({8, 100}, {{4}, {0, 1, 2, 3}, {from}}, {{4}, {0, 1, 2, 3}, {to}}));
  };
  EXPECT_EQ(sent(Spread::Partial(), Spread::Shard(0)), 3 * 800);
  EXPECT_EQ(sent(Spread::Partial(), Spread::Replicate()), 2 * 3 * 800);
  for (const Spread from : {Spread::Partial(), Spread::Replicate(), Spread::Shard(1)}) {
    EXPECT_EQ(sent(from, Spread::Partial()), 0);
  }
}

}  // namespace
}  // namespace shardkeep
