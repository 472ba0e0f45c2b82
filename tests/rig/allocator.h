// A caching allocator with the rules of PyTorch's for CUDA. A freed block belongs again to the
// stream that it was allocated on, at once, unless `recordStream` has named others that use it.
// The block is poisoned at the earliest point at which its next owner could write to it.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

namespace shardkeep::rig {

c10::DeviceAllocator& DeviceMemory();

}  // namespace shardkeep::rig
