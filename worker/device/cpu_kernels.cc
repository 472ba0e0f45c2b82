// Highway compiles this file once for each instruction set, by including it again.
#include "worker/device/cpu_kernels.h"

#include <algorithm>

// Lanes below needs vectors of a size that is known when compiling.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/device/cpu_kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardkeep::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Work is done in blocks that stay in the first cache, so a task reads its memory once.
constexpr int64_t kBlock = 512;
constexpr int kMostLanes = 16;
using Tag = hn::CappedTag<float, kMostLanes>;
constexpr int64_t kLanes = hn::MaxLanes(Tag());

// The value type for rules. They are compiled without this instruction set before they are inlined
// here, so they must see no bare vector. The destructor keeps Lanes out of registers in any call
// that is not inlined, where the two sides would disagree on the convention.
struct Lanes {
  Lanes() : Lanes(0.0F) {}
  explicit Lanes(float value) : vector(hn::Set(Tag(), value)) {}
  explicit Lanes(hn::Vec<Tag> lanes) : vector(lanes) {}
  ~Lanes() {}  // NOLINT(modernize-use-equals-default)

  static Lanes Load(const float* from) { return Lanes(hn::LoadU(Tag(), from)); }
  void Store(float* to) const { hn::StoreU(vector, Tag(), to); }

  hn::Vec<Tag> vector;
};

inline Lanes operator+(const Lanes& a, const Lanes& b) {
  return Lanes(hn::Add(a.vector, b.vector));
}
inline Lanes operator-(const Lanes& a, const Lanes& b) {
  return Lanes(hn::Sub(a.vector, b.vector));
}
inline Lanes operator*(const Lanes& a, const Lanes& b) {
  return Lanes(hn::Mul(a.vector, b.vector));
}
inline Lanes operator/(const Lanes& a, const Lanes& b) {
  return Lanes(hn::Div(a.vector, b.vector));
}
inline Lanes Max(const Lanes& a, const Lanes& b) { return Lanes(hn::Max(a.vector, b.vector)); }
inline Lanes Sqrt(const Lanes& a) { return Lanes(hn::Sqrt(a.vector)); }

using Moments = std::array<float*, kMaxMoments>;

// `count` is a multiple of kLanes.
template <typename Chosen>
[[gnu::flatten]] void ApplyWhole(const Chosen rule, const float* gradient, float scale,
                                 float* weights, const Moments moments, int64_t count) {
  const int used = rule.moments();
  for (int64_t i = 0; i < count; i += kLanes) {
    Lanes weight = Lanes::Load(weights + i);
    std::array<Lanes, kMaxMoments> kept;
    for (int m = 0; m < kMaxMoments; ++m) {
      if (m < used) kept[m] = Lanes::Load(moments[m] + i);
    }
    rule.Apply(weight, scale == 0 ? Lanes() : Lanes::Load(gradient + i) * Lanes(scale),
               kept.data());
    for (int m = 0; m < kMaxMoments; ++m) {
      if (m < used) kept[m].Store(moments[m] + i);
    }
    weight.Store(weights + i);
  }
}

// Applies the rule to `count` elements of a task from `start`, whose weights are at `weights`.
template <typename Chosen>
void Apply(const Chosen& rule, const UpdateTask& task, int64_t start, int64_t count,
           float* weights) {
  const float* gradient = task.gradient + start;
  Moments moments{};
  for (int m = 0; m < rule.moments(); ++m) moments[m] = task.moments[m] + start;
  const int64_t whole = count / kLanes * kLanes;
  ApplyWhole(rule, gradient, task.gradient_scale, weights, moments, whole);
  if (whole == count) return;

  // The rest goes through the same instructions, by way of padded copies.
  using Padded = std::array<float, kLanes>;
  const auto pad = [&](const float* from, Padded& to) {
    std::copy(from + whole, from + count, to.begin());
    return to.data();
  };
  Padded last_gradient{};
  Padded last_weights{};
  std::array<Padded, kMaxMoments> last_values{};
  Moments last_moments{};
  for (int m = 0; m < rule.moments(); ++m) last_moments[m] = pad(moments[m], last_values[m]);
  ApplyWhole(rule, pad(gradient, last_gradient), task.gradient_scale, pad(weights, last_weights),
             last_moments, kLanes);
  std::copy_n(last_weights.data(), count - whole, weights + whole);
  for (int m = 0; m < rule.moments(); ++m) {
    std::copy_n(last_moments[m], count - whole, moments[m] + whole);
  }
}

template <typename Half, typename Chosen>
void ApplyThroughMaster(const Chosen& rule, const UpdateTask& task) {
  for (int64_t start = 0; start < task.count; start += kBlock) {
    const int64_t count = std::min(kBlock, task.count - start);
    Half* weights = static_cast<Half*>(task.weights) + start;
    float* master = task.master + start;
    for (int64_t i = 0; i < count; ++i) master[i] = MasterOf(weights[i], master[i]);
    Apply(rule, task, start, count, master);
    for (int64_t i = 0; i < count; ++i) weights[i].bits = Half::From(master[i]).bits;
  }
}

template <typename Chosen>
void UpdateWith(const Chosen& rule, const UpdateTask& task) {
  if (task.dtype == DType::kBFloat16) return ApplyThroughMaster<BFloat16>(rule, task);
  if (task.dtype == DType::kFloat16) return ApplyThroughMaster<Float16>(rule, task);
  Apply(rule, task, 0, task.count, static_cast<float*>(task.weights));
}

template <typename Addend>
void AccumulateFrom(const AccumulateTask task) {
  float* const target = task.target;
  const auto* const addend = static_cast<const Addend*>(task.addend);
  for (int64_t i = 0; i < task.count; ++i) {
    target[i] = task.Combine(target[i], addend == nullptr ? 0 : static_cast<float>(addend[i]));
  }
}

template <typename Half>
void CastTo(const CastTask task) {
  auto* const target = static_cast<Half*>(task.target);
  for (int64_t i = 0; i < task.count; ++i) target[i].bits = Half::From(task.source[i]).bits;
}

}  // namespace

void Cast(const CastTask& task) {
  task.dtype == DType::kBFloat16 ? CastTo<BFloat16>(task) : CastTo<Float16>(task);
}

void Update(const UpdateTask& task) {
  std::visit([&](const auto& rule) { UpdateWith(rule, task); }, task.rule);
}

void Accumulate(const AccumulateTask& task) {
  if (task.addend_dtype == DType::kBFloat16) return AccumulateFrom<BFloat16>(task);
  if (task.addend_dtype == DType::kFloat16) return AccumulateFrom<Float16>(task);
  const bool copies =
      task.scale == 0 && task.addend != nullptr && task.low == -INFINITY && task.high == INFINITY;
  if (!copies) return AccumulateFrom<float>(task);
  std::copy_n(static_cast<const float*>(task.addend), task.count, task.target);
}

void SumSquares(const SumSquaresTask& task) {
  // Doubles cannot overflow here, so a sum is not finite only if a value is not. The number of
  // partial sums is fixed, so the order of additions does not depend on the vectors' width.
  std::array<double, kMostLanes> partial{};
  int64_t i = 0;
  for (; i + kMostLanes <= task.count; i += kMostLanes) {
    for (int lane = 0; lane < kMostLanes; ++lane) {
      const double value = task.values[i + lane];
      partial[lane] += value * value;
    }
  }
  double sum = 0;
  for (; i < task.count; ++i) sum += static_cast<double>(task.values[i]) * task.values[i];
  for (const double part : partial) sum += part;
  *task.result = sum;
}

void Sum(std::span<const float* const> sources, float* target, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    auto sum = hn::LoadU(Tag(), sources[0] + i);
    for (size_t s = 1; s < sources.size(); ++s)
      sum = hn::Add(sum, hn::LoadU(Tag(), sources[s] + i));
    hn::StoreU(sum, Tag(), target + i);
  }
  for (; i < count; ++i) {
    float sum = sources[0][i];
    for (size_t s = 1; s < sources.size(); ++s) sum += sources[s][i];
    target[i] = sum;
  }
}

}  // namespace shardkeep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardkeep {

HWY_EXPORT(Accumulate);
HWY_EXPORT(Cast);
HWY_EXPORT(SumSquares);
HWY_EXPORT(Update);
HWY_EXPORT(Sum);

void RunOnCpu(const AccumulateTask& task) { HWY_DYNAMIC_DISPATCH(Accumulate)(task); }
void RunOnCpu(const CastTask& task) { HWY_DYNAMIC_DISPATCH(Cast)(task); }
void RunOnCpu(const SumSquaresTask& task) { HWY_DYNAMIC_DISPATCH(SumSquares)(task); }
void RunOnCpu(const UpdateTask& task) { HWY_DYNAMIC_DISPATCH(Update)(task); }

void SumOnCpu(std::span<const float* const> sources, float* target, int64_t count) {
  HWY_DYNAMIC_DISPATCH(Sum)(sources, target, count);
}

}  // namespace shardkeep
#endif
