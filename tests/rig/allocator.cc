#include "tests/rig/allocator.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "tests/rig/streams.h"

namespace shardkeep::rig {
namespace {

constexpr size_t kRounding = 512;
constexpr int kPoisonByte = 0xFF;  // NaN in every floating-point type.

struct Block {
  std::byte* memory;
  size_t bytes;
  gpu::Stream stream;
  std::set<gpu::Stream> other_streams = {};
  // Once the block is freed, this counts the streams that have yet to reach that point.
  std::shared_ptr<std::atomic<size_t>> streams_behind = nullptr;

  bool IsReusable() const { return other_streams.empty() || *streams_behind == 0; }
};

class CachingAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, kDevice};
    bytes = (bytes + kRounding - 1) / kRounding * kRounding;
    std::byte* memory = TakeCached(bytes);
    if (memory == nullptr) memory = Reserve(bytes);
    const std::lock_guard lock(mutex_);
    stats_.allocated_bytes[0].increase(bytes);
    return {memory, new Block{memory, bytes, CurrentStream()}, &Delete, kDevice};
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    if (pointer.get_deleter() != &Delete) return;  // Other memory, such as the arena.
    const std::lock_guard lock(mutex_);
    auto* block = static_cast<Block*>(pointer.get_context());
    if (HandleOf(stream) != block->stream) block->other_streams.insert(HandleOf(stream));
  }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    std::unique_lock lock(mutex_);
    const Cache cache = std::exchange(cache_, {});
    for (const auto& [key, block] : cache) stats_.reserved_bytes[0].decrease(block.bytes);
    lock.unlock();
    for (const auto& [key, block] : cache) gpu::Free(block.memory);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    const std::lock_guard lock(mutex_);
    return stats_;
  }
  void resetPeakStats(c10::DeviceIndex /*device*/) override {
    const std::lock_guard lock(mutex_);
    stats_.allocated_bytes[0].reset_peak();
    stats_.reserved_bytes[0].reset_peak();
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  bool initialized() override { return true; }
  void copy_data(void* /*target*/, const void* /*source*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the rig has no copy-on-write storage.");
  }

 private:
  using Cache = std::multimap<std::pair<gpu::Stream, size_t>, Block>;

  static void Delete(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    static_cast<CachingAllocator&>(DeviceMemory()).Keep(std::move(*block));
  }

  std::byte* TakeCached(size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto [begin, end] = cache_.equal_range({CurrentStream(), bytes});
    const auto found =
        std::find_if(begin, end, [](const auto& entry) { return entry.second.IsReusable(); });
    return found == end ? nullptr : cache_.extract(found).mapped().memory;
  }

  std::byte* Reserve(size_t bytes) {
    std::byte* memory = gpu::Malloc(bytes);
    if (memory == nullptr) {
      emptyCache({});
      memory = gpu::Malloc(bytes);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, memory != nullptr, "the rig lacks ", bytes, " bytes.");
    const std::lock_guard lock(mutex_);
    stats_.reserved_bytes[0].increase(bytes);
    return memory;
  }

  void Keep(Block block) {
    block.streams_behind = std::make_shared<std::atomic<size_t>>(block.other_streams.size() + 1);
    // Kernels run one at a time, and the last of these poisons the block.
    const auto arrive = [memory = block.memory, bytes = block.bytes, left = block.streams_behind] {
      if (*left == 1) std::memset(gpu::Resolve(memory, bytes), kPoisonByte, bytes);
      --*left;
    };
    gpu::Launch(block.stream, "poison", arrive);
    for (const gpu::Stream stream : block.other_streams) gpu::Launch(stream, "poison", arrive);
    const std::lock_guard lock(mutex_);
    stats_.allocated_bytes[0].decrease(block.bytes);
    const std::pair key(block.stream, block.bytes);
    cache_.emplace(key, std::move(block));
  }

  std::mutex mutex_;
  Cache cache_;
  c10::CachingDeviceAllocator::DeviceStats stats_;
};

}  // namespace

c10::DeviceAllocator& DeviceMemory() {
  static auto* const allocator = new CachingAllocator;
  return *allocator;
}

}  // namespace shardkeep::rig
