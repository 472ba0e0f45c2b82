// Highway compiles this file once for each instruction set, by including it again.
#include "common/device/cpu_kernels.h"

#include <algorithm>

// Lanes below needs vectors of a size that is known when compiling.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/device/cpu_kernels.cc"
#include <hwy/cache_control.h>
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
constexpr size_t kLineBytes = kMostLanes * sizeof(float);
constexpr size_t kLongRunBytes = 1 << 18;
// Processors do not fetch ahead across pages by themselves.
constexpr int64_t kFloatsAhead = 512;

bool StartsLine(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kLineBytes == 0;
}

void FetchAhead(const float* values) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may be past the end, where no pointer may be.
  hwy::Prefetch(reinterpret_cast<const float*>(reinterpret_cast<uintptr_t>(values) +
                                               kFloatsAhead * sizeof(float)));
}

// The vector type that optimizer rules compute with. Rules are compiled without this instruction
// set before they are inlined here, so they must see no bare vector. The destructor keeps Lanes out
// of registers in calls that are not inlined, where the two sides' conventions would differ.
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
    FetchAhead(weights + i);
    FetchAhead(gradient + i);
    std::array<Lanes, kMaxMoments> kept;
    for (int m = 0; m < kMaxMoments; ++m) {
      if (m >= used) continue;
      kept[m] = Lanes::Load(moments[m] + i);
      FetchAhead(moments[m] + i);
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

template <typename Half, typename Source>
void CastFrom(const CastTask task) {
  auto* const target = static_cast<Half*>(task.target);
  const auto* const source = static_cast<const Source*>(task.source);
  for (int64_t i = 0; i < task.count; ++i) {
    target[i].bits = Half::From(source == nullptr ? 0 : static_cast<float>(source[i])).bits;
  }
}

template <typename Half>
void CastTo(const CastTask& task) {
  if (task.source_dtype == DType::kBFloat16) return CastFrom<Half, BFloat16>(task);
  if (task.source_dtype == DType::kFloat16) return CastFrom<Half, Float16>(task);
  CastFrom<Half, float>(task);
}

// Doubles cannot overflow here, so a sum is not finite only if a value is not. The number of
// partial sums is fixed, so the order of additions does not depend on the vectors' width.
class Squares {
 public:
  void AddLine(const float* values) {
    for (int lane = 0; lane < kMostLanes; ++lane) {
      const double value = values[lane];
      partial_[lane] += value * value;
    }
  }
  double TotalWith(std::span<const float> rest) const {
    double sum = 0;
    for (const double value : rest) sum += value * value;
    for (const double part : partial_) sum += part;
    return sum;
  }

 private:
  std::array<double, kMostLanes> partial_{};
};

// Sums the sources from `begin` to `end`, and returns the sum of the squares of the results.
double SumRun(std::span<const float* const> sources, float* target, int64_t begin, int64_t end,
              bool past_caches) {
  past_caches = past_caches && StartsLine(target + begin);
  Squares squares;
  int64_t i = begin;
  for (; i + kMostLanes <= end; i += kMostLanes) {
    alignas(kLineBytes) std::array<float, kMostLanes> line;
    for (int64_t lane = 0; lane < kMostLanes; lane += kLanes) {
      auto sum = hn::LoadU(Tag(), sources[0] + i + lane);
      for (const float* source : sources.subspan(1)) {
        sum = hn::Add(sum, hn::LoadU(Tag(), source + i + lane));
      }
      hn::Store(sum, Tag(), &line[lane]);
      past_caches ? hn::Stream(sum, Tag(), target + i + lane)
                  : hn::StoreU(sum, Tag(), target + i + lane);
    }
    for (const float* source : sources) FetchAhead(source + i);
    squares.AddLine(line.data());
  }
  const std::span<const float> rest(target + i, end - i);
  for (; i < end; ++i) {
    float sum = sources[0][i];
    for (const float* source : sources.subspan(1)) sum += source[i];
    target[i] = sum;
  }
  return squares.TotalWith(rest);
}

}  // namespace

void Copy(std::span<const std::byte> source, std::byte* target) {
  using Bytes = hn::CappedTag<uint8_t, kLineBytes>;
  size_t done = 0;
  if (source.size() >= kLongRunBytes) {
    for (; !StartsLine(target + done); ++done) target[done] = source[done];
    const auto* const from = reinterpret_cast<const uint8_t*>(source.data());
    for (; done + kLineBytes <= source.size(); done += hn::Lanes(Bytes())) {
      hn::Stream(hn::LoadU(Bytes(), from + done), Bytes(),
                 reinterpret_cast<uint8_t*>(target) + done);
    }
    hwy::FlushStream();
  }
  std::copy(source.begin() + done, source.end(), target + done);
}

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
  Copy(std::as_bytes(std::span(static_cast<const float*>(task.addend), task.count)),
       reinterpret_cast<std::byte*>(task.target));
}

// With its kind known and independent totals, the compiler vectorises the loop.
template <FoldKind kKind>
double FoldAs(const FoldTask& given) {
  const FoldTask task{given.values, given.count, nullptr, kKind};
  std::array<double, kMostLanes> totals{};
  totals.fill(task.start());
  int64_t i = 0;
  for (; i + kMostLanes <= task.count; i += kMostLanes) {
    for (int lane = 0; lane < kMostLanes; ++lane) {
      totals[lane] = task.Combine(totals[lane], task.Term(task.values[i + lane], i + lane));
    }
  }
  double total = task.start();
  for (; i < task.count; ++i) total = task.Combine(total, task.Term(task.values[i], i));
  for (const double part : totals) total = task.Combine(total, part);
  return total;
}

double FoldSquares(const FoldTask& task) {
  Squares squares;
  int64_t i = 0;
  for (; i + kMostLanes <= task.count; i += kMostLanes) squares.AddLine(task.values + i);
  return squares.TotalWith({task.values + i, task.values + task.count});
}

void Fold(const FoldTask& task) {
  using enum FoldKind;
  constexpr std::array kByKind = {FoldSquares,       FoldAs<kSum>, FoldAs<kMagnitudes>,
                                  FoldAs<kNonzeros>, FoldAs<kMax>, FoldAs<kMaxOfNegated>,
                                  FoldAs<kChecksum>};
  *task.result = kByKind[static_cast<int>(task.kind)](task);
}

void Sum(std::span<const float* const> sources, std::span<float> target,
         std::span<const FoldTask> squares) {
  const bool is_long = target.size_bytes() >= kLongRunBytes;
  int64_t done = 0;
  for (const FoldTask& task : squares) {
    const int64_t begin = task.values - target.data();
    SumRun(sources, target.data(), done, begin, is_long);
    done = begin + task.count;
    *task.result = SumRun(sources, target.data(), begin, done, is_long);
  }
  SumRun(sources, target.data(), done, std::ssize(target), is_long);
  hwy::FlushStream();
}

}  // namespace shardkeep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardkeep {

HWY_EXPORT(Accumulate);
HWY_EXPORT(Cast);
HWY_EXPORT(Copy);
HWY_EXPORT(Fold);
HWY_EXPORT(Update);
HWY_EXPORT(Sum);

void RunOnCpu(const AccumulateTask& task) { HWY_DYNAMIC_DISPATCH(Accumulate)(task); }
void RunOnCpu(const CastTask& task) { HWY_DYNAMIC_DISPATCH(Cast)(task); }
void RunOnCpu(const FoldTask& task) { HWY_DYNAMIC_DISPATCH(Fold)(task); }
void RunOnCpu(const UpdateTask& task) { HWY_DYNAMIC_DISPATCH(Update)(task); }

void CopyOnCpu(std::span<const std::byte> source, std::byte* target) {
  HWY_DYNAMIC_DISPATCH(Copy)(source, target);
}

void SumOnCpu(std::span<const float* const> sources, std::span<float> target,
              std::span<const FoldTask> squares) {
  HWY_DYNAMIC_DISPATCH(Sum)(sources, target, squares);
}

}  // namespace shardkeep
#endif
