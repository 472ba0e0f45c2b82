// Returns to the system what glibc's heap would keep. Elsewhere these do nothing.
#pragma once

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace shardkeep {

inline void TrimHeap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// The hole that an aligned tensor leaves is too small for the next of its size. So although each
// gradient is freed at once, the heap can grow by all of them in one backward pass. A heap that
// keeps its size, as under a tuned malloc, is left alone. Not thread-safe.
class HeapWatch {
 public:
  void TrimIfGrown() {
    constexpr uintptr_t kGrowth = 32 << 20;
    const auto top = reinterpret_cast<uintptr_t>(sbrk(0));
    lowest_ = std::min(lowest_, top);
    if (top - lowest_ < kGrowth) return;
    TrimHeap();
    lowest_ = top;
  }

 private:
  uintptr_t lowest_ = UINTPTR_MAX;  // Since the last trim.
};

}  // namespace shardkeep
