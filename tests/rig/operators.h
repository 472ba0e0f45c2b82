// Gives the rig every operator that the CPU has a kernel for.
#pragma once

#include <c10/core/Storage.h>

namespace shardkeep::rig {

void RegisterOperators();

// Gives a storage other memory, and queues the copy of its bytes.
void ResizeStorage(const c10::Storage& storage, size_t bytes);

}  // namespace shardkeep::rig
