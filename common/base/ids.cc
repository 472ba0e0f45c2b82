#include "common/base/ids.h"

#include <random>

namespace shardkeep {

uint64_t RandomId() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

}  // namespace shardkeep
