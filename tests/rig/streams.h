// The rig's device and streams, as PyTorch names them. A stream's id is its handle.
#pragma once

#include <c10/core/Stream.h>

#include "tests/rig/gpu.h"

namespace shardkeep::rig {

inline const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);

inline gpu::Stream& CurrentStream() {
  thread_local gpu::Stream stream = nullptr;
  return stream;
}

inline gpu::Stream HandleOf(const c10::Stream& stream) {
  return reinterpret_cast<gpu::Stream>(stream.id());  // NOLINT(performance-no-int-to-ptr)
}

inline c10::Stream TorchStream(gpu::Stream handle) {
  return c10::Stream(c10::Stream::UNSAFE, kDevice, reinterpret_cast<c10::StreamId>(handle));
}

}  // namespace shardkeep::rig
