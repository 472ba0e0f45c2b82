// Units of arithmetic that a Stream runs in batches. Pointers are into the device's memory. The
// tasks of a batch may run side by side, so none may write what another touches.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "common/optimizers/rule.h"
#include "common/sharding/dtype.h"

namespace shardkeep {

// target = clamp(target * scale + addend, low, high). A scale of zero does not read the target,
// and a null addend is zeros. NaN stays NaN.
struct AccumulateTask {
  SK_KERNEL float Combine(float old, float added) const {
    float value = (scale == 0 ? 0 : old * scale) + added;
    value = value < low ? low : value;
    return value > high ? high : value;
  }

  float* target;
  int64_t count;
  float scale;
  const void* addend = nullptr;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  DType addend_dtype = DType::kFloat32;
};

// Rounds to a half-precision type. A null source is zeros.
struct CastTask {
  const void* source;
  int64_t count;
  void* target;
  DType dtype;
  DType source_dtype = DType::kFloat32;
};

// target = the sum, in float32 and in order, of `parts` runs of `count` values. The runs follow one
// another in `addends`.
struct SumTask {
  const void* addends;
  int parts;
  DType dtype;
  int64_t count;
  float* target;
};

// Copies `rows` runs of `row_bytes`. A pitch is the distance between the starts of two rows.
struct RowsTask {
  const std::byte* source;
  int64_t source_pitch;
  std::byte* target;
  int64_t target_pitch;
  int64_t row_bytes;
  int64_t rows;
};

// Sets *differs to 1 if any of `count` 64-bit words do, and otherwise leaves it alone.
struct CompareTask {
  const uint64_t* first;
  const uint64_t* second;
  int64_t count;
  int32_t* differs;
};

// The ways in which a FoldTask turns values into one number.
enum class FoldKind { kSquares, kSum, kMagnitudes, kNonzeros, kMax, kMaxOfNegated, kChecksum };

// *result = the sum, or the largest, of one term for each value. Its bits never depend on timing.
struct FoldTask {
  SK_KERNEL bool takes_max() const {
    return kind == FoldKind::kMax || kind == FoldKind::kMaxOfNegated;
  }
  SK_KERNEL double start() const {
    return takes_max() ? -std::numeric_limits<double>::infinity() : 0;
  }
  SK_KERNEL double Combine(double a, double b) const {
    if (!takes_max()) return a + b;
    return a > b ? a : b;
  }
  SK_KERNEL double Term(float value, int64_t index) const {
    switch (kind) {
      case FoldKind::kSquares:
        return static_cast<double>(value) * value;
      case FoldKind::kMagnitudes:
        return value < 0 ? -value : value;
      case FoldKind::kNonzeros:
        return value != 0 ? 1 : 0;
      case FoldKind::kMaxOfNegated:
        return -value;
      case FoldKind::kChecksum:
        return Scramble(std::bit_cast<uint32_t>(value), static_cast<uint32_t>(index));
      default:
        return value;
    }
  }
  // Returns 24 bits that depend on all of the word and on its place, and whose sums are exact.
  SK_KERNEL static int32_t Scramble(uint32_t word, uint32_t place) {
    word = (word ^ place * 0x9E3779B1U) * 0x85EBCA6BU;
    return static_cast<int32_t>((word ^ word >> 15) * 0xC2B2AE35U >> 8);
  }

  const float* values;  // For a checksum they are any 32-bit words.
  int64_t count;
  double* result;
  FoldKind kind = FoldKind::kSquares;
};

// One fused pass: scale the gradient, apply the rule, and round to the weights' type.
struct UpdateTask {
  Rule rule;
  int64_t count;
  const float* gradient;
  float gradient_scale;  // Zero does not read the gradient.
  DType dtype;
  void* weights;
  float* master;  // The float32 copy of half-precision weights. Null for float32.
  std::array<float*, kMaxMoments> moments;
};

// Returns the master weight to update. A weight that is not the rounded master has been set by the
// trainer, and replaces the master.
template <typename Half>
SK_KERNEL float MasterOf(Half weight, float master) {
  const auto edited = static_cast<float>(weight);
  return Half::From(master).bits == weight.bits ? master : edited;
}

}  // namespace shardkeep
