#pragma once

#include <bit>
#include <cstdint>

#include "absl/strings/string_view.h"

namespace shardkeep {

// A running 64-bit hash that is the same in every process. It detects accidents, not attacks.
class Digest {
 public:
  Digest& AddText(absl::string_view text);
  Digest& Add(int64_t number);
  Digest& AddReal(double number) { return Add(std::bit_cast<int64_t>(number)); }

  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0;
};

}  // namespace shardkeep
