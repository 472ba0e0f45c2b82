#pragma once

#include <deque>
#include <vector>

#include "common/device/cpu_stream.h"

namespace shardkeep {

// Runs the updates of a GPU's model that are done on the host: those of a twin, and under offload.
// One core would take longer than the GPU's whole step, so it uses several. Thread-safe.
class HostUpdater {
 public:
  HostUpdater();

  // Returns when they are done. The bits do not depend on the number of threads.
  void Run(const std::vector<UpdateTask>& tasks);

 private:
  std::deque<CpuStream> threads_;
};

}  // namespace shardkeep
