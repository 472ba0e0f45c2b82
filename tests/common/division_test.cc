#include "common/sharding/division.h"

#include <numeric>

#include "common/sharding/catalog.h"
#include "common/sharding/layout.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

using Lists = std::vector<std::vector<int>>;

// Each member takes the list that it is in, if any.
absl::StatusOr<Cells> CellsFor(int size, const Lists& groups, const Lists& dp_groups = {},
                               const Lists& meshes = {}) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<v1::Ties> ties(size);
  const auto tie = [&](const Lists& lists, auto field) {
    for (const std::vector<int>& list : lists) {
      for (const int rank : list) {
        if (rank < size) *(ties[rank].*field)() = {list.begin(), list.end()};
      }
    }
  };
  tie(groups, &v1::Ties::mutable_shard_group);
  tie(dp_groups, &v1::Ties::mutable_dp_group);
  tie(meshes, &v1::Ties::mutable_mesh_peers);
  return Divide(ranks, ties);
}

TEST(DivisionTest, MeshesJoinPartsIntoStages) {
  const Cells cells =
      Must(CellsFor(8, {{0, 2}, {1, 3}, {4, 6}, {5, 7}}, {}, {{0, 1}, {2, 3}, {4, 5}, {6, 7}}));
  const Division division(cells, 8);
  EXPECT_EQ(division.leaders(), (std::vector{0, 1, 4, 5}));
  for (int member = 0; member < 8; ++member) EXPECT_EQ(division.cell(member).stage(), member / 4);
  EXPECT_EQ(division.PartOf(7), (std::vector{5, 7}));
  EXPECT_TRUE(Must(CellsFor(3, {{0, 1, 2}})).empty());
}

TEST(DivisionTest, TwinsStayWithinTheirShardGroup) {
  const Cells cells = Must(CellsFor(6, {{0, 2, 4}, {1, 3, 5}}, {{0, 1}, {2, 3}, {4, 5}}));
  EXPECT_EQ(Division(cells, 6).parts(), 1);
  EXPECT_EQ(Division(cells, 6).SameSliceOwners(3), (std::vector{2, 3}));
  v1::Layout layout;
  for (int rank = 0; rank < 6; ++rank) layout.add_holders()->set_rank(rank);
  AssignTwins(std::vector<std::string>(6), cells, layout);
  const v1::Layout own = ShardLayoutOf(layout, cells, 3);
  EXPECT_EQ(RanksOf(own), (std::vector{1, 3, 5}));
  for (int place = 0; place < 3; ++place) {
    EXPECT_EQ(own.holders(*TwinOf(own, place)).rank(), TwinOf(layout, own.holders(place).rank()));
  }
}

TEST(DivisionTest, TiesThatDoNotFitAreRefused) {
  EXPECT_ERROR(CellsFor(3, {{0, 1}, {1, 2}}), "rank 1 disagrees with rank 0 on the group");
  EXPECT_ERROR(CellsFor(2, {{0, 1, 2}}), "rank 2 is in rank 0's group, but not in its step_group");
  EXPECT_ERROR(CellsFor(4, {{0, 1}, {2, 3}}, {{0, 3}, {1, 2}}), "not two axes of one grid");
  EXPECT_ERROR(CellsFor(4, {{0, 1}, {2, 3}}, {{0, 2}}), "not two axes of one grid");
  EXPECT_ERROR(CellsFor(2, {{0, 1}}, {{0, 1}}), "not two axes of one grid");
}

TensorSpec RowsOf(int64_t first, int64_t rows, int64_t columns = 3) {
  return {.name = "w", .shape = {rows, columns}, .portion = Portion{{4, columns}, {first, 0}}};
}

TEST(CatalogTest, PiecesAndCopiesAreOneTensorWithinAStage) {
  const TensorSpec bias{"b", {3}};
  const Catalog catalog =
      Must(Catalog::Make(std::vector<Catalog::Part>{{{RowsOf(0, 3), bias}, 0, 0},
                                                    {{RowsOf(3, 1), bias}, 0, 1},
                                                    {{RowsOf(0, 0)}, 0, 2},
                                                    {{bias}, 1, 3}}));
  ASSERT_EQ(catalog.tensors.size(), 3);
  EXPECT_EQ(catalog.tensors[0].shape, (std::vector<int64_t>{4, 3}));
  EXPECT_EQ(catalog.tensors[2].name, "stage1.b");
  EXPECT_EQ(catalog.entries[1][0].piece, 1);
  EXPECT_EQ(catalog.entries[1][1].copies, 2);
  EXPECT_FALSE(catalog.entries[1][1].first);
  EXPECT_EQ(catalog.entries[2][0].copies, 0);
}

TEST(CatalogTest, PiecesMustMakeUpTheirTensor) {
  const auto with = [](const TensorSpec& other) {
    return Catalog::Make(std::vector<Catalog::Part>{{{RowsOf(0, 2)}, 0, 0}, {{other}, 0, 1}});
  };
  EXPECT_OK(with(RowsOf(2, 2)));
  EXPECT_ERROR(with(RowsOf(1, 2)), "overlap or leave gaps");
  EXPECT_ERROR(with(RowsOf(3, 1)), "overlap or leave gaps");
  EXPECT_ERROR(with(RowsOf(2, 2, 5)),
               "rank 1 disagrees with rank 0 on \"w\": [4, 5] against [4, 3]");
}

}  // namespace
}  // namespace shardkeep
