#pragma once

#include "absl/strings/string_view.h"
#include "common/device/device.h"

namespace shardkeep {

// Whether `shardkeep run` leaves the workers to the trainers.
struct Mode {
  bool embedded;
  absl::string_view reason;  // For the user, if the choice was not theirs.
};

// `wanted` is the value of --mode.
inline Mode ChooseMode(absl::string_view wanted, const DeviceInfo& device) {
  if (wanted != "auto" || device.shareable) return {wanted == "embedded", ""};
  return {true,
          "the workers are embedded in the trainers, because the GPU does not run under MPS. Two "
          "processes would take turns on it, and nothing would overlap. Start MPS to use daemons."};
}

}  // namespace shardkeep
