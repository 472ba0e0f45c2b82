#include "client/internal/gradient_scheduler.h"

#include <algorithm>
#include <numeric>

#include "common/device/cpu_kernels.h"
#include "tests/support/draw.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

using Sums = std::vector<std::vector<float>>;

Sums ZerosFor(const ModelSpec& spec) {
  Sums sums;
  for (const TensorSpec& tensor : spec.tensors) sums.emplace_back(tensor.elements());
  return sums;
}

// Reads a buffer as late as it may, so that one that is reused too early shows in the sums.
class LateWorker final : public GradientScheduler::Worker {
 public:
  LateWorker(const ModelSpec& spec, std::function<bool()> stalls)
      : plan(Must(Plan::Make(spec, 2))),
        arena(plan.arena_bytes() / sizeof(float)),
        sums(ZerosFor(spec)),
        stalls_(std::move(stalls)) {}

  void Write(std::vector<AccumulateTask> tasks) override {
    std::set<float*> targets;
    for (const AccumulateTask& task : tasks) {
      EXPECT_TRUE(targets.insert(task.target).second);
      RunOnCpu(task);
    }
  }

  void Cast(std::vector<CastTask> /*tasks*/) override { ADD_FAILURE() << "all is float32"; }

  absl::StatusOr<Gradient> Spill(const Gradient& gradient, int64_t bytes) override {
    const auto* values = static_cast<const float*>(gradient.data);
    return Gradient{spilled_.emplace_back(values, values + bytes / SizeOf(DType::kFloat32)).data()};
  }

  absl::StatusOr<bool> BeginRound(const v1::BeginRound& round) override {
    if (plan.device() != DeviceKind::kCpu && !round.blocking() && stalls_()) return false;
    EXPECT_TRUE(announced_.empty());
    announced_.assign(round.buckets().begin(), round.buckets().end());
    rounds.emplace_back(round.buckets().begin(), round.buckets().end());
    return true;
  }

  absl::Status Issue(int bucket, std::optional<int> slot,
                     const std::vector<int>& tensors) override {
    if (announced_.empty() || announced_.front() != bucket) return Invalid("it was not announced");
    announced_.pop_front();
    const int64_t offset = slot ? plan.slot_offset(*slot) : plan.buckets()[bucket].resident_offset;
    issued.emplace_back(bucket, tensors.empty() ? nullptr : &arena[offset / sizeof(float)]);
    return absl::OkStatus();
  }

  absl::StatusOr<bool> AwaitReduced(uint64_t count, absl::Duration timeout) override {
    if (count > issued.size()) return Aborted("deadlock: that bucket has not been issued");
    if (count > reduced_ && timeout != absl::InfiniteDuration() && stalls_()) return false;
    for (; reduced_ < count; ++reduced_) {
      const auto [bucket, buffer] = issued[reduced_];
      for (const Piece& piece : plan.buckets()[bucket].pieces) {
        for (int64_t i = 0; buffer != nullptr && i < piece.count; ++i) {
          sums[piece.tensor][piece.tensor_offset + i] += buffer[piece.offset + i];
        }
      }
    }
    return true;
  }

  GradientScheduler NewScheduler(const ModelSpec& spec) {
    std::vector<bool> trainable;
    for (const TensorSpec& tensor : spec.tensors) trainable.push_back(tensor.trainable);
    return {plan, trainable, reinterpret_cast<std::byte*>(arena.data()), *this};
  }

  const Plan plan;
  std::vector<float> arena;
  Sums sums;
  std::vector<std::vector<int>> rounds;
  std::vector<std::pair<int, const float*>> issued;

 private:
  const std::function<bool()> stalls_;
  std::deque<int> announced_;
  std::deque<std::vector<float>> spilled_;
  uint64_t reduced_ = 0;
};

absl::Status Add(GradientScheduler& scheduler, int tensor, std::vector<float> values) {
  const auto owner = std::make_shared<std::vector<float>>(std::move(values));
  return scheduler.Add(tensor, {owner->data(), DType::kFloat32, owner});
}

// Runs random passes, in which tensors come in any order, twice or never. Returns the rounds.
std::vector<std::vector<int>> RunRandomSteps(int seed, bool disturbed) {
  Draw draw(seed);
  Draw timing(seed);
  ModelSpec spec = draw.Spec({DType::kFloat32});
  spec.device = draw.OneIn(3) ? DeviceKind::kCuda : DeviceKind::kCpu;
  LateWorker worker(spec, [&] { return disturbed && timing.OneIn(3); });
  GradientScheduler scheduler = worker.NewScheduler(spec);
  scheduler.SetOverlap(!disturbed || timing.OneIn(2));
  Sums expected = ZerosFor(spec);
  for (int step = 0; step < 4; ++step) {
    for (int pass = draw.Between(1, 3); pass > 0; --pass) {
      scheduler.SetNoSync(draw.OneIn(3));
      for (int count = draw.Between(0, 20); count > 0; --count) {
        const int tensor = draw.Between(0, worker.plan.tensors() - 1);
        const std::vector<float> values = draw.Wholes(spec.tensors[tensor].elements());
        std::transform(values.begin(), values.end(), expected[tensor].begin(),
                       expected[tensor].begin(), std::plus<>());
        EXPECT_OK(Add(scheduler, tensor, values));
      }
      EXPECT_OK(scheduler.EndPass());
    }
    EXPECT_OK(scheduler.Flush());
    if (auto order = scheduler.EndStep(); !order.empty()) scheduler.SetOrder(std::move(order));
    EXPECT_OK(worker.AwaitReduced(worker.issued.size(), absl::InfiniteDuration()));
    EXPECT_TRUE(worker.sums == expected);
  }
  return worker.rounds;
}

TEST(GradientScheduler, EveryGradientIsReducedOnceAndTimingDoesNotChangeTheRounds) {
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    EXPECT_EQ(RunRandomSteps(seed, false), RunRandomSteps(seed, true));
  }
}

// Six tensors, each of which fills a bucket.
ModelSpec SixBuckets(Level level) {
  ModelSpec spec{.level = level, .bucket_cap = 64};
  for (int i = 0; i < 6; ++i) spec.tensors.push_back({absl::StrCat(i), {64}});
  return spec;
}

TEST(GradientScheduler, OnceTheOrderIsLearntEachBucketLeavesAsItCompletes) {
  for (const Level level : {Level::kOs, Level::kOsG}) {
    LateWorker worker(SixBuckets(level), [] { return false; });
    GradientScheduler scheduler = worker.NewScheduler(SixBuckets(level));
    const std::vector<int> order = {2, 0, 5, 1, 4, 3};
    for (const int tensor : order) ASSERT_OK(Add(scheduler, tensor, std::vector<float>(64)));
    ASSERT_OK(scheduler.Flush());
    ASSERT_EQ(scheduler.EndStep(), order);
    scheduler.SetOrder(order);
    for (const int tensor : order) {
      ASSERT_OK(Add(scheduler, tensor, std::vector<float>(64)));
      EXPECT_EQ(worker.issued.back().first, tensor);
    }
  }
}

TEST(GradientScheduler, StageOneReducesOnceAStepAndStageTwoOnceAPass) {
  for (const auto& [level, rounds] : {std::pair(Level::kOs, 2), std::pair(Level::kOsG, 6)}) {
    LateWorker worker(SixBuckets(level), [] { return false; });
    GradientScheduler scheduler = worker.NewScheduler(SixBuckets(level));
    for (int pass = 1; pass <= 6; ++pass) {
      ASSERT_OK(Add(scheduler, 0, std::vector<float>(64)));
      ASSERT_OK(pass % 3 == 0 ? scheduler.Flush() : scheduler.EndPass());
      if (pass % 3 == 0) scheduler.EndStep();
    }
    EXPECT_EQ(worker.rounds.size(), rounds);
  }
}

}  // namespace
}  // namespace shardkeep
