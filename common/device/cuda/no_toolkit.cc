// Takes the place of real_api.cc in a build without the CUDA toolkit.
#include "common/device/cuda/cuda_api.h"

namespace shardkeep {

absl::StatusOr<std::shared_ptr<CudaApi>> OpenGpu(int /*local_rank*/, const std::string& /*uuid*/) {
  return Refused("cannot use a GPU: Shardkeep was built without CUDA. Build it with nvcc 12.5 or ",
                 "later on PATH, or use --device cpu (SHARDKEEP_DEVICE=cpu).");
}

}  // namespace shardkeep
