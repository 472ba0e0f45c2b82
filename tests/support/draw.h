// Seeded inputs for property tests.
#pragma once

#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/sharding/manifest.h"

namespace shardkeep {

class Draw {
 public:
  explicit Draw(uint64_t seed) : engine_(seed) {}

  // Both bounds are included.
  int Between(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }
  bool OneIn(int count) { return Between(1, count) == 1; }
  std::mt19937_64& engine() { return engine_; }

  std::vector<float> Normals(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(engine_);
    return values;
  }

  // Small whole numbers, whose sums are exact in any order.
  std::vector<float> Wholes(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(Between(-8, 8));
    return values;
  }

  // Scalars, empty tensors and frozen ones, in buckets so small that many tensors span several.
  ModelSpec Spec(const std::vector<DType>& dtypes) {
    ModelSpec spec{.level = static_cast<Level>(Between(1, 3)),
                   .bucket_cap = OneIn(5) ? 0 : Between(1, 600),
                   .broadcast_groups = Between(1, 3),
                   .offload = OneIn(3)};
    for (int i = 0, count = Between(1, 12); i < count; ++i) {
      TensorSpec tensor{.name = absl::StrCat("t", i),
                        .shape = std::vector<int64_t>(Between(0, 2)),
                        .dtype = dtypes[Between(0, static_cast<int>(dtypes.size()) - 1)]};
      for (int64_t& extent : tensor.shape) extent = Between(i == 0 ? 1 : 0, 30);
      tensor.trainable = tensor.dtype != DType::kByte && !OneIn(6);
      tensor.whole = OneIn(4);
      spec.tensors.push_back(tensor);
    }
    return spec;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace shardkeep
