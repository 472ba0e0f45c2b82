#pragma once

#include <string>

#include "client/cli/target.h"

namespace shardkeep {

struct TraceOptions {
  void AddTo(Flags& flags);

  TargetOptions target;
  std::string output = "trace.json";
  double seconds = 10;
};

// Writes the Trace Event format, which Perfetto opens.
absl::Status WriteTrace(const TraceOptions& options);

}  // namespace shardkeep
