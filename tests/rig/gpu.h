// The rig's one imitated GPU, which PyTorch shares with the embedded worker. This header includes
// nothing of Shardkeep's, so that it can stand beside PyTorch's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#pragma GCC visibility push(default)

// A call that fails throws std::runtime_error.
namespace shardkeep::rig::gpu {

// Null is the default stream.
using Stream = void*;
using Event = std::shared_ptr<void>;

// Returns null if the GPU is full.
std::byte* Malloc(int64_t bytes);
// Waits for the whole device.
void Free(std::byte* memory);

Stream NewStream();
// `work` runs later, on any thread, and must take neither the GIL nor a lock of the rig's. If it
// throws, the host's next wait does.
void Launch(Stream stream, const std::string& kernel, std::function<void()> work);
// Only within `work`: returns the address at which the host can reach this device memory.
std::byte* Resolve(const void* memory, size_t bytes);

Event Record(Stream stream);
void Wait(Stream stream, const Event& event);
bool Query(const Event& event);

// These two make the host wait.
void Await(const Event& event);
void Synchronize();

// Tests control the device with these, through ctypes. controls.py says what each is for.
extern "C" {
void RigSetCapacity(int64_t bytes);
int64_t RigFreeBytes();
void RigPauseAtUpdate();
void RigResume(Stream first);
void RigHold(Stream stream);
void RigRelease();
void RigRunAhead(Stream stream);
void RigFailNextAllGather();
}

}  // namespace shardkeep::rig::gpu

#pragma GCC visibility pop
