#include "tests/rig/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

#include "tests/rig/streams.h"

namespace shardkeep::rig {
namespace {

struct DeviceGenerator final : at::CPUGeneratorImpl {
  DeviceGenerator() {
    device_ = kDevice;
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

}  // namespace

at::Generator NewGenerator() { return at::make_generator<DeviceGenerator>(); }

const at::Generator& DefaultGenerator() {
  static const auto* const generator = new at::Generator(NewGenerator());
  return *generator;
}

at::Generator CopyToHost(const at::Generator& generator) {
  TORCH_CHECK(generator.device() == kDevice, "a generator on ", generator.device(),
              " cannot fill a tensor on ", kDevice, ".");
  at::Generator copy = at::detail::createCPUGenerator();
  copy.set_state(generator.get_state());
  return copy;
}

}  // namespace shardkeep::rig
