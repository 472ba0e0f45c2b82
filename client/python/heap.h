// Returns to the system the freed memory that glibc's heap would keep. Does nothing without glibc.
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

// Trims the heap whenever it has grown much. The hole that a freed, aligned tensor leaves is too
// small for the next tensor of that size. So although each gradient is freed at once, the heap can
// grow by all of them in one backward pass. Otherwise it is left alone. Not thread-safe.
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
  uintptr_t lowest_ = UINTPTR_MAX;  // The heap's lowest top since the last trim.
};

}  // namespace shardkeep
