#include "common/device/cpu_kernels.h"

#include <hwy/targets.h>

#include <cmath>

#include "tests/support/draw.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

using Values = std::map<std::string, double>;

// Weights and moments that can be updated in pieces.
struct Tensor {
  explicit Tensor(std::vector<float> initial) : weights(std::move(initial)) {
    moments.fill(std::vector<float>(weights.size()));
  }

  UpdateTask Task(const Rule& rule, const std::vector<float>& gradient, int64_t begin,
                  int64_t end) {
    return {.rule = rule,
            .count = end - begin,
            .gradient = gradient.data() + begin,
            .gradient_scale = 0.5F,
            .dtype = DType::kFloat32,
            .weights = weights.data() + begin,
            .master = nullptr,
            .moments = {&moments[0][begin], &moments[1][begin], &moments[2][begin]}};
  }

  std::vector<float> weights;
  std::array<std::vector<float>, kMaxMoments> moments;
};

Rule RuleAt(const std::string& optimizer, const Values& values, int step) {
  return Must(MakeRule(optimizer, Options(values), {step, step == 0 ? 0 : kMaxMoments}));
}

TEST(CpuKernels, AdamWFollowsThePaper) {
  constexpr int kCount = 37;
  Draw draw(1);
  Tensor tensor(draw.Normals(kCount));
  std::vector<double> weights(tensor.weights.begin(), tensor.weights.end());
  std::vector<double> m(kCount);
  std::vector<double> v(kCount);
  for (int t = 1; t <= 5; ++t) {
    const std::vector<float> gradient = draw.Normals(kCount);
    const Rule rule = RuleAt("adamw", {{"lr", 0.1}, {"eps", 0.3}, {"weight_decay", 0.2}}, t - 1);
    RunOnCpu(tensor.Task(rule, gradient, 0, kCount));
    for (int i = 0; i < kCount; ++i) {
      const double g = gradient[i] * 0.5;
      m[i] = 0.9 * m[i] + 0.1 * g;
      v[i] = 0.999 * v[i] + 0.001 * g * g;
      const double root = std::sqrt(v[i] / (1 - std::pow(0.999, t)));
      weights[i] -= 0.1 * (m[i] / (1 - std::pow(0.9, t)) / (root + 0.3) + 0.2 * weights[i]);
      ASSERT_NEAR(tensor.weights[i], weights[i], 1e-6);
    }
  }
}

TEST(CpuKernels, BitsDependNeitherOnInstructionsNorOnCuts) {
  constexpr int kCount = 1100;
  const auto train = [](const std::string& optimizer, const Values& values, int cut) {
    Draw draw(2);
    Tensor tensor(draw.Normals(kCount));
    for (int step = 0; step < 3; ++step) {
      const std::vector<float> gradient = draw.Normals(kCount);
      RunOnCpu(tensor.Task(RuleAt(optimizer, values, step), gradient, 0, cut));
      RunOnCpu(tensor.Task(RuleAt(optimizer, values, step), gradient, cut, kCount));
    }
    double squares = 0;
    RunOnCpu(FoldTask{tensor.weights.data(), kCount, &squares});
    return std::pair(tensor.weights, squares);
  };
  const std::map<std::string, Values> optimizers = {
      {"adam", {{"amsgrad", 1}, {"weight_decay", 0.1}}},
      {"sgd", {{"momentum", 0.9}, {"nesterov", 1}, {"weight_decay", 0.1}}}};
  for (const auto& [optimizer, values] : optimizers) {
    const auto expected = train(optimizer, values, 0);
    int cut = 0;
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      EXPECT_TRUE(train(optimizer, values, cut += 13) == expected) << hwy::TargetName(target);
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST(CpuKernels, AMasterKeepsWhatHalfPrecisionWouldLoseAndAdoptsEdits) {
  std::vector<BFloat16> weights(2, BFloat16::From(1));
  Tensor masters({0, 0});
  const std::vector<float> gradient = {2, 2};
  UpdateTask task = masters.Task(RuleAt("sgd", {{"lr", 0x1p-12}}, 0), gradient, 0, 2);
  task.dtype = DType::kBFloat16;
  task.weights = weights.data();
  task.master = masters.weights.data();
  for (int step = 0; step < 256; ++step) {
    if (step == 128) weights[1] = BFloat16::From(0.75F);
    RunOnCpu(task);
  }
  EXPECT_EQ(static_cast<float>(weights[0]), 1 - 0x1p-4F);
  EXPECT_EQ(static_cast<float>(weights[1]), 0.75F - 0x1p-5F);
}

TEST(CpuKernels, AccumulateScalesAddsAndClampsButKeepsNaN) {
  std::vector<float> target = {1, -4, NAN, 3};
  const std::vector<float> addend = {1, 1, 1, 1};
  RunOnCpu(AccumulateTask{target.data(), 4, 2, addend.data(), -5, 5});
  EXPECT_EQ(target[0], 3);
  EXPECT_EQ(target[1], -5);
  EXPECT_TRUE(std::isnan(target[2]));
  EXPECT_EQ(target[3], 5);
  RunOnCpu(AccumulateTask{target.data(), 4, 0, addend.data()});
  EXPECT_EQ(target, addend);
}

TEST(CpuKernels, ANormIsFiniteExactlyWhenItsValuesAre) {
  std::vector<float> values(100, 0x1p127F);
  double squares = 0;
  RunOnCpu(FoldTask{values.data(), 100, &squares});
  EXPECT_EQ(squares, 100 * 0x1p254);
  values[99] = INFINITY;
  RunOnCpu(FoldTask{values.data(), 100, &squares});
  EXPECT_FALSE(std::isfinite(squares));
}

TEST(CpuKernels, ACopyOfAnyLengthAndAlignmentWritesItsTargetAlone) {
  Draw draw(3);
  const std::vector<float> values = draw.Normals(100'000);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const int most : {0, 200, 399'000, 399'000, 399'000}) {
      const auto source = std::as_bytes(std::span(values))
                              .subspan(draw.Between(0, 99), draw.Between(most * 2 / 3, most));
      const int offset = draw.Between(0, 99);
      std::vector<std::byte> copy(source.size() + 200, std::byte{7});
      std::vector<std::byte> expected = copy;
      std::ranges::copy(source, expected.begin() + offset);
      CopyOnCpu(source, &copy[offset]);
      EXPECT_TRUE(copy == expected) << hwy::TargetName(target);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

// A recovery measures the same gradients again, in a pass of its own.
TEST(CpuKernels, ASumWithItsSquaresHasTheBitsOfTwoPasses) {
  Draw draw(4);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const int count : {5, 1000, 70'001}) {
      std::vector<float> sum = draw.Normals(count);
      const std::vector<float> first = draw.Normals(count);
      const std::vector<float> last = draw.Normals(count);
      std::vector<float> expected(count);
      for (int i = 0; i < count; ++i) expected[i] = first[i] + sum[i] + last[i];
      std::array<double, 40> squares{};
      std::vector<FoldTask> tasks;
      for (int begin = 0; begin < count && tasks.size() < squares.size();) {
        const int length = draw.Between(0, (count - begin) / 4 + 1);
        tasks.push_back({&sum[begin], length, &squares[tasks.size()]});
        begin += length + draw.Between(0, 20);
      }
      SumOnCpu(std::array<const float*, 3>{first.data(), sum.data(), last.data()}, sum, tasks);
      EXPECT_TRUE(sum == expected) << hwy::TargetName(target);
      for (const FoldTask& task : tasks) {
        double alone = -1;
        RunOnCpu(FoldTask{task.values, task.count, &alone});
        EXPECT_EQ(*task.result, alone) << hwy::TargetName(target);
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Rules, WrongOptionsAreNamed) {
  EXPECT_ERROR(MakeRule("lamb", Options({}), {}), "Use sgd, adam, adamw,");
  EXPECT_ERROR(MakeRule("sgd", Options({{"rate", 1}}), {}), "\"rate\" is not an option");
  EXPECT_ERROR(MakeRule("sgd", Options({{"lr", NAN}}), {}), "\"lr\" is nan");
  EXPECT_ERROR(MakeRule("adam", Options({{"beta1", 1}}), {}), "less than 1");
}

}  // namespace
}  // namespace shardkeep
