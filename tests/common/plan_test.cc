#include "common/sharding/plan.h"

#include <algorithm>
#include <numeric>

#include "common/sharding/wire.h"
#include "tests/support/draw.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

class DrawnPlan : public testing::TestWithParam<int> {
 protected:
  // Each test goes through many plans.
  static void ForEach(const std::function<void(const ModelSpec&, const Plan&)>& check) {
    for (int seed = 0; seed < 200; ++seed) {
      SCOPED_TRACE(seed);
      const ModelSpec spec =
          Draw(seed).Spec({DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kByte});
      check(spec, Must(Plan::Make(spec, GetParam())));
    }
  }
};

TEST_P(DrawnPlan, EveryElementHasOneOwnerAndLiesWhereItsTensorDoes) {
  ForEach([](const ModelSpec& spec, const Plan& plan) {
    std::vector<int64_t> covered(plan.tensors());
    std::vector<int> extents(plan.tensors());
    for (int index = 0; index < plan.bucket_count(); ++index) {
      const Bucket& bucket = plan.buckets()[index];
      ASSERT_EQ(bucket.slice_elements * plan.members(), bucket.elements);
      ASSERT_EQ(bucket.slice_elements % Plan::kAlignment, 0);
      for (int member = 0; member < plan.members(); ++member) {
        for (const Piece& piece : bucket.Slice(member)) {
          const Placement& placement = plan.placement(piece.tensor);
          const int64_t size = SizeOf(bucket.dtype);
          ASSERT_EQ(bucket.dtype, spec.tensors[piece.tensor].dtype);
          ASSERT_EQ(bucket.trainable, spec.tensors[piece.tensor].trainable);
          ASSERT_TRUE(placement.first_bucket <= index && index < placement.end_bucket);
          ASSERT_LE(piece.offset + piece.count, bucket.slice_elements);
          ASSERT_EQ(piece.tensor_offset, covered[piece.tensor]);
          ASSERT_EQ(bucket.sharded, placement.sharded);
          ASSERT_TRUE(bucket.sharded ||
                      bucket.weights_offset +
                              (member * bucket.slice_elements + piece.offset) * size ==
                          placement.offset + piece.tensor_offset * size);
          const Extent extent = plan.Extents(piece.tensor).at(extents[piece.tensor]++);
          ASSERT_EQ(std::tie(extent.bucket, extent.member, extent.tensor_offset, extent.offset,
                             extent.count),
                    std::tie(index, member, piece.tensor_offset, piece.offset, piece.count));
          covered[piece.tensor] += piece.count;
        }
      }
    }
    for (int tensor = 0; tensor < plan.tensors(); ++tensor) {
      ASSERT_EQ(covered[tensor], spec.tensors[tensor].elements());
    }
  });
}

TEST_P(DrawnPlan, RegionsOfTheArenaDoNotOverlap) {
  ForEach([](const ModelSpec&, const Plan& plan) {
    std::vector<std::pair<int64_t, int64_t>> regions = {
        {plan.slot_offset(0), Plan::kSlots * plan.slot_bytes()},
        {plan.zeros_offset(), plan.slot_bytes()},
        {plan.fetch_offset(0), plan.fetch_bytes()},
        {plan.sync_offset(), plan.sync_entries() * 8},
        {plan.arena_bytes(), 0}};
    for (const Bucket& bucket : plan.buckets()) {
      ASSERT_LE(bucket.elements * 4, plan.slot_bytes());
      // The shards are checked as if they lay before the arena.
      regions.emplace_back(bucket.weights_offset - (bucket.sharded ? plan.shards_bytes() : 0),
                           bucket.sharded ? bucket.slice_bytes() : bucket.weight_bytes());
      ASSERT_TRUE(!bucket.sharded ||
                  plan.fetch_offset(0) + bucket.weight_bytes() <= plan.fetch_offset(1));
      if (bucket.dtype == DType::kByte) continue;
      regions.emplace_back(bucket.resident_offset, bucket.elements * 4);
    }
    std::sort(regions.begin(), regions.end());
    for (size_t i = 1; i < regions.size(); ++i) {
      ASSERT_LE(regions[i - 1].first + regions[i - 1].second, regions[i].first);
    }
    ASSERT_EQ(regions.back().first, plan.arena_bytes());
  });
}

TEST_P(DrawnPlan, BucketsAreSortedByTypeAndKeepToTheCap) {
  ForEach([](const ModelSpec& spec, const Plan& plan) {
    ASSERT_TRUE(std::is_sorted(plan.buckets().begin(), plan.buckets().end(),
                               [](const Bucket& a, const Bucket& b) { return a.dtype < b.dtype; }));
    for (const Bucket& bucket : plan.buckets()) {
      if (spec.bucket_cap == 0) {
        ASSERT_EQ(bucket.pieces.size(), 1);
      } else {
        ASSERT_LE(bucket.elements, std::max(spec.bucket_cap, Plan::kAlignment * plan.members()));
      }
    }
    std::vector<int> all(plan.bucket_count());
    std::iota(all.begin(), all.end(), 0);
    ASSERT_TRUE(std::ranges::is_permutation(plan.BackwardOrder(), all));
  });
}

TEST_P(DrawnPlan, DigestSurvivesTheWireAndTellsGroupsApart) {
  ForEach([](const ModelSpec& spec, const Plan& plan) {
    ASSERT_EQ(Must(Plan::Make(FromProto(ToProto(spec)), plan.members())).digest(), plan.digest());
    ASSERT_NE(Must(Plan::Make(spec, plan.members() + 1)).digest(), plan.digest());
  });
}

INSTANTIATE_TEST_SUITE_P(Members, DrawnPlan, testing::Values(1, 2, 3, 7));

TEST(Plan, BucketsGrowWithTheModelAndStayASmallPartOfALargeOne) {
  const auto buckets = [](int64_t elements, Level level) {
    ModelSpec spec{.tensors = {{"w", {elements}}}, .bucket_cap = 1 << 23};
    spec.level = level;
    return Must(Plan::Make(spec, 2)).bucket_count();
  };
  EXPECT_EQ(buckets(1 << 16, Level::kOsG), 1);
  EXPECT_EQ(buckets(1 << 21, Level::kOsG), 4);
  EXPECT_EQ(buckets(1 << 23, Level::kOsG), 8);
  EXPECT_EQ(buckets(1 << 25, Level::kOsG), 16);
  EXPECT_EQ(buckets(1 << 26, Level::kOsG), 16);
  EXPECT_EQ(buckets(1 << 28, Level::kOsG), 64);
  EXPECT_EQ(buckets(1 << 26, Level::kPGOs), 32);
}

TEST(Plan, RefusesAModelWithTooManyBuckets) {
  const ModelSpec spec{.tensors = {{"w", {1 << 30}}}, .bucket_cap = 1};
  EXPECT_ERROR(Plan::Make(spec, 2), "Raise the bucket size");
}

}  // namespace
}  // namespace shardkeep
