// Queues an operator's CPU kernel on the current stream of the rig.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace shardkeep::rig {

// The results must have their shapes before the kernel has run. So the operator is first rehearsed
// on the host with made-up values, once for each combination of layouts. Only if the values decide
// the shapes, or are the result, does the host wait for them, as it would for a real GPU.
void QueueKernel(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace shardkeep::rig
