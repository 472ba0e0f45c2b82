#include "common/base/limits.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/status.h"

namespace shardkeep {

absl::Status CheckName(absl::string_view what, absl::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes ||
      std::any_of(name.begin(), name.end(), absl::ascii_iscntrl)) {
    return Invalid(what, " must have 1 to ", kMaxNameBytes,
                   " bytes and no control characters. Choose another name.");
  }
  return absl::OkStatus();
}

absl::Status CheckRange(absl::string_view what, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    return Invalid(what, " is ", value, ", but must be between ", low, " and ", high, ".");
  }
  return absl::OkStatus();
}

absl::Status CheckIndex(absl::string_view what, int64_t index, size_t size) {
  return CheckRange(what, index, 0, static_cast<int64_t>(size) - 1);
}

}  // namespace shardkeep
