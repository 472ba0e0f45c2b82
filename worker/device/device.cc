#include "worker/device/device.h"

#include "worker/device/cpu_device.h"

namespace shardkeep {

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& kind) {
  if (kind == "cpu") return std::make_unique<CpuDevice>();
  return Invalid("this release has no device \"", kind, "\". Use --device cpu.");
}

}  // namespace shardkeep
