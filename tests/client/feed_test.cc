// Tests subscribers against real workers.
#include "client/feed.h"

#include <atomic>
#include <thread>

#include "tests/support/local_cluster.h"
#include "tests/support/threads.h"
#include "tests/support/workbench.h"
#include "worker/feed/publisher.h"

namespace shardkeep {
namespace {

// Step n sets element n % kElements of a transposed matrix to -(n + 1).
class FeedTest : public testing::TestWithParam<ClusterShape> {
 protected:
  static constexpr int kRows = 30;
  static constexpr int kColumns = 40;
  static constexpr int kElements = kRows * kColumns;

  FeedTest() {
    const TensorSpec matrix{"w", {kRows, kColumns}, DType::kFloat32, true, {1, kRows}, {"tied"}};
    OnEach(2, [&](int rank) {
      Device& device = *cluster.trainer_devices[rank];
      benches[rank].emplace(device, device.BorrowStream(nullptr));
      models[rank] = Must(cluster.sessions[rank]->Open({.tensors = {matrix}}));
      EXPECT_OK(models[rank]->Start());
    });
  }

  std::unique_ptr<Feed> Subscribe() const {
    return Must(Feed::Subscribe({.coordinator = cluster.address.ToString()}));
  }

  void Step() {
    std::vector<float> gradient(kElements);
    gradient[steps % kElements] = steps < kElements ? steps + 1 : kElements;
    OnEach(2, [&](int rank) {
      EXPECT_OK(models[rank]->DropGradients(std::array{0}));
      const float* there = benches[rank]->Upload(gradient).data();
      EXPECT_OK(models[rank]->AddGradient(0, {there, DType::kFloat32, std::make_shared<int>()}));
      const ParameterGroup group{"sgd", {{"lr", 1.0}}, {0}};
      EXPECT_OK(models[rank]->Step({&group, 1}));
    });
    ++steps;
  }

  // Steps until the workers know of the feed, which then need not wait for its first pull.
  void Join(Feed& feed, Feed::Weights& weights) {
    std::atomic<bool> done = false;
    const std::jthread reader([&] {
      ExpectStep(Must(feed.Pull(weights)), weights);
      done = true;
    });
    while (!done) Step();
  }

  static void ExpectStep(int64_t step, const Feed::Weights& weights) {
    std::vector<float> expected(kElements);
    for (int64_t n = 0; n < step; ++n) {
      const int64_t offset = n % kElements;
      expected[offset % kRows * kColumns + offset / kRows] = static_cast<float>(-(n + 1));
    }
    const std::string bytes(reinterpret_cast<const char*>(expected.data()),
                            sizeof(float) * kElements);
    EXPECT_TRUE(weights == (Feed::Weights{{"tied", bytes}, {"w", bytes}})) << "at step " << step;
  }

  LocalCluster cluster{GetParam()};
  std::array<std::optional<Workbench>, 2> benches;
  std::array<std::unique_ptr<Model>, 2> models;
  int steps = 0;
};

TEST_P(FeedTest, LaterPullsBringOnlyChangesAtAnyPace) {
  std::array feeds = {Subscribe(), Subscribe()};
  std::array<Feed::Weights, 2> weights;
  for (int i = 0; i < 2; ++i) Join(*feeds[i], weights[i]);
  for (int round = 1; round <= 40; ++round) {
    Step();
    for (int i = 0; i < (round % 20 == 0 ? 2 : 1); ++i) {
      const int64_t before = feeds[i]->bytes_received();
      EXPECT_EQ(Must(feeds[i]->Pull(weights[i])), steps);
      ExpectStep(steps, weights[i]);
      if (round <= 20) continue;
      EXPECT_LT(feeds[i]->bytes_received() - before, kElements / 4);
    }
  }
}

TEST_P(FeedTest, EveryPullDuringTrainingIsOneCommit) {
  std::atomic<int> running = 3;
  std::vector<std::jthread> readers;
  readers.reserve(3);
  for (int i = 0; i < 3; ++i) {
    readers.emplace_back([&] {
      const auto feed = Subscribe();
      Feed::Weights weights;
      for (int64_t pull = 0, last = 0; pull < 15; ++pull) {
        last = Must(feed->Pull(weights, last + pull % 2));
        ExpectStep(last, weights);
      }
      --running;
    });
  }
  while (running > 0) Step();
}

TEST_P(FeedTest, APinOutlastsStepsUntilOthersNeedItsRoom) {
  std::vector<std::unique_ptr<Feed>> stalled;
  const auto live = Subscribe();
  Feed::Weights weights;
  Join(*live, weights);
  for (size_t i = 0; i < Publisher::kMostPublications; ++i) {
    Step();
    EXPECT_EQ(Must(stalled.emplace_back(Subscribe())->Pin()), steps);
  }
  const int first = steps + 1 - static_cast<int>(stalled.size());
  Step();
  const std::string values = Must(stalled[0]->Read(0, Feed::Wanted::kAll))[0].values;
  ExpectStep(first, {{"tied", values}, {"w", values}});
  ExpectStep(Must(live->Pull(weights, steps)), weights);
  const auto is_dropped = [](auto& feed) { return absl::IsAborted(feed->Read(0, {}).status()); };
  EXPECT_TRUE(std::ranges::any_of(stalled, is_dropped));
}

INSTANTIATE_TEST_SUITE_P(, FeedTest,
                         testing::Values(ClusterShape{"shm", 2},
                                         ClusterShape{"fake_late", 2, "auto", fake::Timing::kLate}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shardkeep
