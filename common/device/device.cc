#include "common/device/device.h"

#include "common/device/cpu_device.h"
#include "common/device/cuda/cuda_device.h"

namespace shardkeep {

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const std::string& name, int local_rank,
                                                   const std::string& uuid) {
  if (name == NameOf(DeviceKind::kCpu)) return std::make_shared<CpuDevice>();
  if (name != NameOf(DeviceKind::kCuda)) {
    return Invalid("the device \"", name, "\" is unknown. Use cpu or cuda.");
  }
  SK_ASSIGN_OR_RETURN(std::shared_ptr<CudaApi> api, OpenGpu(local_rank, uuid));
  return std::make_shared<CudaDevice>(std::move(api));
}

}  // namespace shardkeep
