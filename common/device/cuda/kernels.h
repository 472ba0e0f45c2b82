// What each thread of each kernel does, and how tasks are packed into launches. It is plain C++, so
// that the tests run these very lines on the host; launch.cu adds only the entry points.
#pragma once

#include <algorithm>
#include <span>
#include <type_traits>
#include <vector>

#include "common/device/tasks.h"

namespace shardkeep::kernels {

inline constexpr int kThreads = 256;
// A launch carries its tasks as its arguments, which CUDA copies at once, and limits to 32 KiB.
inline constexpr int kTasksPerLaunch = 256;
// A block works on one tile of one task. Tiles grow so that a launch has at most kMaxBlocks.
inline constexpr int64_t kSmallestTile = 4096;
inline constexpr int kMaxBlocks = 8192;

template <typename Item>
struct Batch {
  // Returns the item that a block works on.
  SK_KERNEL int ItemOf(int block) const {
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (first_block[middle] <= block) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
  SK_KERNEL int blocks() const { return first_block[count]; }

  int count;
  int64_t tile;
  std::array<int, kTasksPerLaunch + 1> first_block;
  // Rules have no default value, so the items are left as they are until they are set.
  union Slot {
    Slot() {}  // NOLINT(modernize-use-equals-default)
    Item item;
  };
  std::array<Slot, kTasksPerLaunch> slots;
};

// An UpdateTask whose rule and type of weight are known when compiling.
template <typename Chosen, typename Weight>
struct UpdateItem {
  Chosen rule;
  float gradient_scale;
  int64_t count;
  const float* gradient;
  Weight* weights;
  float* master;
  std::array<float*, kMaxMoments> moments;
};

// The blocks of a Fold launch leave their results here, and the last to finish combines them, in
// an order that does not depend on timing.
struct FoldScratch {
  unsigned finished;  // Zero between launches.
  std::array<double, kMaxBlocks> partial;
};

// ---- On the GPU

// Values that are loaded and stored together, up to 16 bytes at a time.
template <typename T, int Width>
struct alignas(std::min<size_t>(16, sizeof(T) * Width)) Pack {
  std::array<T, Width> at;
};

template <int Width, typename T>
SK_KERNEL Pack<T, Width>& PackAt(T* values, int64_t index) {
  return *reinterpret_cast<Pack<T, Width>*>(values + index);
}

template <int Width, typename T>
SK_KERNEL const Pack<T, Width>& PackAt(const T* values, int64_t index) {
  return *reinterpret_cast<const Pack<T, Width>*>(values + index);
}

template <typename... Pointers>
SK_KERNEL bool Aligned(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

// One thread's place in the elements of a task.
struct Share {
  // Calls `work.At<Width>(index)` for this thread's whole packs, and `At<1>` for what is left.
  template <int Width, typename Work>
  SK_KERNEL void Visit(bool aligned, Work& work) const {
    const int64_t whole = aligned ? end - (end - begin) % Width : begin;
    for (int64_t i = begin + int64_t{thread} * Width; i < whole; i += int64_t{kThreads} * Width) {
      work.template At<Width>(i);
    }
    for (int64_t i = whole + thread; i < end; i += kThreads) work.template At<1>(i);
  }

  int64_t begin;
  int64_t end;
  int thread;
};

template <typename Addend>
struct Accumulation {
  template <int Width>
  SK_KERNEL void At(int64_t index) const {
    Pack<float, Width> values{};
    Pack<Addend, Width> addends{};
    if (task.scale != 0) values = PackAt<Width>(task.target, index);
    if (task.addend != nullptr) {
      addends = PackAt<Width>(static_cast<const Addend*>(task.addend), index);
    }
    for (int i = 0; i < Width; ++i) {
      values.at[i] = task.Combine(values.at[i], static_cast<float>(addends.at[i]));
    }
    PackAt<Width>(task.target, index) = values;
  }

  const AccumulateTask task;
};

template <typename Addend>
SK_KERNEL void Accumulate(const AccumulateTask& task, const Share& share) {
  const Accumulation<Addend> work{task};
  share.Visit<16 / sizeof(Addend)>(Aligned(task.target, task.addend), work);
}

SK_KERNEL void Run(const AccumulateTask& task, const Share& share) {
  if (task.addend_dtype == DType::kBFloat16) return Accumulate<BFloat16>(task, share);
  if (task.addend_dtype == DType::kFloat16) return Accumulate<Float16>(task, share);
  Accumulate<float>(task, share);
}

template <typename Half, typename Source>
struct Casting {
  template <int Width>
  SK_KERNEL void At(int64_t index) const {
    Pack<Source, Width> values{};
    if (task.source != nullptr)
      values = PackAt<Width>(static_cast<const Source*>(task.source), index);
    Pack<Half, Width> halves{};
    for (int i = 0; i < Width; ++i) halves.at[i] = Half::From(static_cast<float>(values.at[i]));
    PackAt<Width>(static_cast<Half*>(task.target), index) = halves;
  }

  const CastTask task;
};

template <typename Half, typename Source>
SK_KERNEL void CastFrom(const CastTask& task, const Share& share) {
  const Casting<Half, Source> work{task};
  share.Visit<8>(Aligned(task.source, task.target), work);
}

template <typename Half>
SK_KERNEL void CastTo(const CastTask& task, const Share& share) {
  if (task.source_dtype == DType::kBFloat16) return CastFrom<Half, BFloat16>(task, share);
  if (task.source_dtype == DType::kFloat16) return CastFrom<Half, Float16>(task, share);
  CastFrom<Half, float>(task, share);
}

SK_KERNEL void Run(const CastTask& task, const Share& share) {
  task.dtype == DType::kBFloat16 ? CastTo<BFloat16>(task, share) : CastTo<Float16>(task, share);
}

template <typename Addend>
struct Summing {
  template <int Width>
  SK_KERNEL void At(int64_t index) const {
    Pack<float, Width> sums{};
    for (int part = 0; part < task.parts; ++part) {
      const Pack<Addend, Width> addends =
          PackAt<Width>(static_cast<const Addend*>(task.addends), part * task.count + index);
      for (int i = 0; i < Width; ++i) sums.at[i] += static_cast<float>(addends.at[i]);
    }
    PackAt<Width>(task.target, index) = sums;
  }

  const SumTask task;
};

template <typename Addend>
SK_KERNEL void Sum(const SumTask& task, const Share& share) {
  constexpr int kWidth = 16 / sizeof(Addend);
  const Summing<Addend> work{task};
  share.Visit<kWidth>(Aligned(task.addends, task.target) && task.count % kWidth == 0, work);
}

SK_KERNEL void Run(const SumTask& task, const Share& share) {
  if (task.dtype == DType::kBFloat16) return Sum<BFloat16>(task, share);
  if (task.dtype == DType::kFloat16) return Sum<Float16>(task, share);
  Sum<float>(task, share);
}

struct Comparing {
  template <int Width>
  SK_KERNEL void At(int64_t index) {
    const Pack<uint64_t, Width> first = PackAt<Width>(task.first, index);
    const Pack<uint64_t, Width> second = PackAt<Width>(task.second, index);
    for (int i = 0; i < Width; ++i) bits |= first.at[i] ^ second.at[i];
  }

  const CompareTask task;
  uint64_t bits;
};

// Threads that write at once all write the same.
SK_KERNEL void Run(const CompareTask& task, const Share& share) {
  Comparing work{task, 0};
  share.Visit<2>(Aligned(task.first, task.second), work);
  if (work.bits != 0) *task.differs = 1;
}

struct Folding {
  template <int Width>
  SK_KERNEL void At(int64_t index) {
    const Pack<float, Width> pack = PackAt<Width>(task.values, index);
    for (int i = 0; i < Width; ++i) total = task.Combine(total, task.Term(pack.at[i], index + i));
  }

  const FoldTask task;
  double total;
};

// Returns this thread's part of the result.
SK_KERNEL double Run(const FoldTask& task, const Share& share) {
  Folding work{task, task.start()};
  share.Visit<4>(Aligned(task.values), work);
  return work.total;
}

template <typename Chosen, typename Weight>
struct Updating {
  static constexpr bool kHalf = !std::is_same_v<Weight, float>;

  template <int Width>
  SK_KERNEL void At(int64_t index) const {
    const int used = item.rule.moments();
    Pack<Weight, Width> weights = PackAt<Width>(item.weights, index);
    Pack<float, Width> masters{};
    Pack<float, Width> gradients{};
    std::array<Pack<float, Width>, kMaxMoments> moments{};
    if constexpr (kHalf) masters = PackAt<Width>(item.master, index);
    if (item.gradient_scale != 0) gradients = PackAt<Width>(item.gradient, index);
    for (int m = 0; m < kMaxMoments; ++m) {
      if (m < used) moments[m] = PackAt<Width>(item.moments[m], index);
    }
    for (int i = 0; i < Width; ++i) {
      std::array<float, kMaxMoments> kept{};
      for (int m = 0; m < kMaxMoments; ++m) kept[m] = moments[m].at[i];
      const float gradient = gradients.at[i] * item.gradient_scale;
      if constexpr (kHalf) {
        masters.at[i] = MasterOf(weights.at[i], masters.at[i]);
        item.rule.Apply(masters.at[i], gradient, kept.data());
        weights.at[i] = Weight::From(masters.at[i]);
      } else {
        item.rule.Apply(weights.at[i], gradient, kept.data());
      }
      for (int m = 0; m < kMaxMoments; ++m) moments[m].at[i] = kept[m];
    }
    for (int m = 0; m < kMaxMoments; ++m) {
      if (m < used) PackAt<Width>(item.moments[m], index) = moments[m];
    }
    if constexpr (kHalf) PackAt<Width>(item.master, index) = masters;
    PackAt<Width>(item.weights, index) = weights;
  }

  const UpdateItem<Chosen, Weight> item;
};

template <typename Chosen, typename Weight>
SK_KERNEL void Run(const UpdateItem<Chosen, Weight>& item, const Share& share) {
  bool aligned = Aligned(item.gradient, item.weights, item.master);
  for (int m = 0; m < kMaxMoments; ++m) aligned = aligned && Aligned(item.moments[m]);
  const Updating<Chosen, Weight> work{item};
  share.Visit<16 / sizeof(Weight)>(aligned, work);
}

template <typename Item>
SK_KERNEL auto RunThread(const Batch<Item>& batch, int block, int thread) {
  const int index = batch.ItemOf(block);
  const Item& item = batch.slots[index].item;
  const int64_t begin = (block - batch.first_block[index]) * batch.tile;
  const int64_t end = begin + batch.tile;
  return Run(item, Share{begin, end < item.count ? end : item.count, thread});
}

// ---- On the host

// Calls `launch(batch)` with as few batches as hold the items.
template <typename Item, typename Launch>
void ForEachBatch(std::span<const Item> items, const Launch& launch) {
  static_assert(sizeof(Batch<Item>) <= 32'000 && std::is_trivially_copyable_v<Batch<Item>>);
  while (!items.empty()) {
    const std::span<const Item> taken =
        items.first(std::min<size_t>(items.size(), kTasksPerLaunch));
    items = items.subspan(taken.size());
    int64_t elements = 0;
    for (const Item& item : taken) elements += item.count;
    Batch<Item> batch;
    batch.count = static_cast<int>(taken.size());
    // Each item may add a block that is not full.
    batch.tile = (elements / kSmallestTile / (kMaxBlocks - kTasksPerLaunch) + 1) * kSmallestTile;
    batch.first_block[0] = 0;
    for (int i = 0; i < batch.count; ++i) {
      std::construct_at(&batch.slots[i].item, taken[i]);
      const int64_t blocks = (taken[i].count + batch.tile - 1) / batch.tile;
      batch.first_block[i + 1] = batch.first_block[i] + std::max(static_cast<int>(blocks), 1);
    }
    launch(batch);
  }
}

template <typename Chosen, typename Weight, typename Launch>
void ForEachUpdateOf(std::span<const UpdateTask> tasks, DType dtype, const Launch& launch) {
  std::vector<UpdateItem<Chosen, Weight>> items;
  for (const UpdateTask& task : tasks) {
    const Chosen* rule = std::get_if<Chosen>(&task.rule);
    if (rule == nullptr || task.dtype != dtype) continue;
    items.push_back({*rule, task.gradient_scale, task.count, task.gradient,
                     static_cast<Weight*>(task.weights), task.master, task.moments});
  }
  ForEachBatch<UpdateItem<Chosen, Weight>>(items, launch);
}

// A bucket has one dtype and, as a rule, one optimizer, and so takes one launch.
template <size_t Index = 0, typename Launch>
void ForEachUpdate(std::span<const UpdateTask> tasks, const Launch& launch) {
  using Chosen = std::variant_alternative_t<Index, Rule>;
  ForEachUpdateOf<Chosen, float>(tasks, DType::kFloat32, launch);
  ForEachUpdateOf<Chosen, BFloat16>(tasks, DType::kBFloat16, launch);
  ForEachUpdateOf<Chosen, Float16>(tasks, DType::kFloat16, launch);
  if constexpr (Index + 1 < std::variant_size_v<Rule>) ForEachUpdate<Index + 1>(tasks, launch);
}

}  // namespace shardkeep::kernels
