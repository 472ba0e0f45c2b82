#pragma once

#include <deque>
#include <vector>

#include "common/device/cpu_stream.h"

namespace shardkeep {

// Runs optimizer updates on the host for a model on a GPU: those of a twin shard, and of offloaded
// state. One core would take longer than the GPU's whole step, so it uses several. Thread-safe.
class HostUpdater {
 public:
  HostUpdater();

  // Returns when the tasks are done. The bits do not depend on the number of threads.
  void Run(const std::vector<UpdateTask>& tasks);

 private:
  std::deque<CpuStream> threads_;
};

}  // namespace shardkeep
