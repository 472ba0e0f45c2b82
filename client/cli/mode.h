#pragma once

#include "absl/strings/string_view.h"
#include "common/device/device.h"

namespace shardkeep {

// Whether `shardkeep run` embeds the workers in the trainers, or starts them as daemons.
struct Mode {
  bool embedded;
  absl::string_view reason;  // Explains the choice, if the user did not make it.
};

// `wanted` is the value of --mode.
inline Mode ChooseMode(absl::string_view wanted, const DeviceInfo& device) {
  if (wanted != "auto" || device.shareable) return {wanted == "embedded", ""};
  return {true,
          "the workers are embedded in the trainers, because the GPU does not run under MPS. Two "
          "processes would take turns on it, and nothing would overlap. Start MPS to use daemons."};
}

}  // namespace shardkeep
