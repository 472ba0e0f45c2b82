// The rig's random numbers. With the same seed they are those of a CPU generator, so that a plain
// CPU run is the reference also for dropout.
#pragma once

#include <ATen/core/Generator.h>

namespace shardkeep::rig {

at::Generator NewGenerator();
const at::Generator& DefaultGenerator();

// Returns a CPU generator in the same state.
at::Generator CopyToHost(const at::Generator& generator);

}  // namespace shardkeep::rig
