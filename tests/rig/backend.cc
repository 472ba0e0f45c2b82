// Registers the imitated GPU with PyTorch, as the out-of-tree backend PrivateUse1.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "tests/rig/allocator.h"
#include "tests/rig/generator.h"
#include "tests/rig/operators.h"
#include "tests/rig/streams.h"

namespace shardkeep::rig {
namespace {

gpu::Event& EventAt(void* event) { return *static_cast<gpu::Event*>(event); }

// PyTorch's access to devices, streams and events. An event is null until it has been recorded.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "the rig has only one device.");
  }
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kDevice;
  }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { gpu::Synchronize(); }

  c10::Stream getStream(c10::Device /*device*/) const override {
    return TorchStream(CurrentStream());
  }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override {
    return TorchStream(nullptr);
  }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return TorchStream(gpu::NewStream());
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return TorchStream(std::exchange(CurrentStream(), HandleOf(stream)));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override { return HandleOf(stream); }
  bool queryStream(const c10::Stream& stream) const override {
    return gpu::Query(gpu::Record(HandleOf(stream)));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    gpu::Await(gpu::Record(HandleOf(stream)));
  }
  void waitStream(const c10::Stream& waiter, const c10::Stream& source) const override {
    gpu::Wait(HandleOf(waiter), gpu::Record(HandleOf(source)));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    DeviceMemory().recordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new gpu::Event;
    EventAt(*event) = gpu::Record(HandleOf(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) gpu::Wait(HandleOf(stream), EventAt(event));
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || gpu::Query(EventAt(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) gpu::Await(EventAt(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<gpu::Event*>(event);
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return DefaultGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex /*device*/) const override {
    return NewGenerator();
  }
  // Pinning gives ordinary memory, so a copy to it waits.
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    ResizeStorage(storage, bytes);
  }
};

}  // namespace

extern "C" __attribute__((visibility("default"))) void RigRegister() {
  c10::impl::registerDeviceGuard(kDevice.type(), new Guard);
  c10::SetAllocator(kDevice.type(), &DeviceMemory());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  RegisterOperators();
  // A kernel's first launch waits for the whole device, and a real GPU needs no kernel for these.
  for (const char* name : {"copy", "poison"}) gpu::Launch(nullptr, name, [] {});
}

}  // namespace shardkeep::rig
