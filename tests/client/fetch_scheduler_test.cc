#include "client/internal/fetch_scheduler.h"

#include <map>

#include "tests/support/draw.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

constexpr int kBuckets = 12;

// Finishes a fetch only when it is awaited. While the peers are away, it finishes no collective.
struct LazyWorker final : FetchScheduler::Worker {
  struct Slot {
    int bucket;
    int version;
    bool together;
    bool pending;
  };

  absl::Status Fetch(int bucket, int slot, FetchScheduler::Mode mode) override {
    EXPECT_FALSE(slots[slot].pending) << "two fetches write to one slot";
    slots[slot] = {bucket, version, mode != FetchScheduler::Mode::kAlone, true};
    fetched.push_back(bucket);
    return absl::OkStatus();
  }
  absl::StatusOr<std::optional<absl::Status>> AwaitFetch(int slot,
                                                         absl::Duration timeout) override {
    if (slots[slot].pending && slots[slot].together && peers_away) {
      EXPECT_LE(timeout, FetchScheduler::kPeerTimeout);
      return std::nullopt;
    }
    slots[slot].pending = false;
    return std::optional(absl::OkStatus());
  }

  std::map<int, Slot> slots;
  std::vector<int> fetched;
  int version = 0;
  bool peers_away = false;
};

class FetchSchedulerTest : public testing::Test {
 protected:
  void Read(int bucket, Purpose purpose) {
    const LazyWorker::Slot& slot = worker.slots[Must(scheduler.Acquire(bucket, purpose))];
    EXPECT_EQ(std::tie(slot.bucket, slot.version, slot.pending),
              std::tuple(bucket, worker.version, false));
    EXPECT_FALSE(slot.together && purpose == Purpose::kOther);
  }
  void Step() {
    scheduler.EndStep();
    ++worker.version;
    worker.fetched.clear();
  }

  const Plan plan = Must(
      Plan::Make({.tensors = {{"w", {kBuckets, 64}}}, .level = Level::kPGOs, .bucket_cap = 64}, 2));
  LazyWorker worker;
  FetchScheduler scheduler{plan, worker};
};

TEST_F(FetchSchedulerTest, EveryReadGetsItsBucketOfThisStepAlsoWhenPeersStayAway) {
  Draw draw(0);
  for (int turn = 0; turn < 20'000 && !HasFailure(); ++turn) {
    if (draw.OneIn(15)) Step();
    if (draw.OneIn(10)) worker.peers_away = draw.OneIn(3);
    if (draw.OneIn(50)) scheduler.SetPrefetch(!draw.OneIn(4));
    Read(draw.Between(0, kBuckets - 1), static_cast<Purpose>(draw.Between(0, 2)));
  }
}

TEST_F(FetchSchedulerTest, TheSecondStepFetchesAheadInTheOrderOfTheFirstAndNothingElse) {
  const std::vector<int> order = {3, 9, 0, 7, 11, 3, 5, 9, 1};
  for (const int bucket : order) Read(bucket, Purpose::kForward);
  Step();
  for (size_t i = 0; i < order.size(); ++i) {
    Read(order[i], Purpose::kForward);
    EXPECT_EQ(worker.fetched.size(), std::min(i + 3, order.size()));
  }
  EXPECT_EQ(worker.fetched, order);
}

}  // namespace
}  // namespace shardkeep
