#include "common/base/digest.h"

#include <xxhash.h>

namespace shardkeep {

Digest& Digest::AddText(absl::string_view text) {
  value_ = XXH3_64bits_withSeed(text.data(), text.size(), value_);
  return *this;
}

Digest& Digest::Add(int64_t number) {
  value_ = XXH3_64bits_withSeed(&number, sizeof number, value_);
  return *this;
}

}  // namespace shardkeep
