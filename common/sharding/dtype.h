// Element types, and conversions between them and float.
#pragma once

#include <bit>
#include <cstdint>

#include "absl/strings/string_view.h"

namespace shardkeep {

// The values are those of shardkeep.v1.DType, and give the order of buckets.
enum class DType {
  kFloat32 = 1,
  kBFloat16 = 2,
  kFloat16 = 3,
  kByte = 4,   // Bytes that only pass through the workers, such as a module's buffers.
  kRaw = 5,    // The bytes of a frozen parameter of some other type.
  kState = 6,  // The bytes of one tensor's state, for an optimizer that runs in the trainers.
};

constexpr bool IsHalf(DType dtype) { return dtype == DType::kBFloat16 || dtype == DType::kFloat16; }

constexpr bool IsFloat(DType dtype) { return dtype == DType::kFloat32 || IsHalf(dtype); }

constexpr int64_t SizeOf(DType dtype) {
  if (dtype == DType::kFloat32) return 4;
  return IsHalf(dtype) ? 2 : 1;
}

constexpr absl::string_view NameOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return "float32";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat16:
      return "float16";
    case DType::kByte:
      return "byte";
    case DType::kRaw:
      return "raw";
    case DType::kState:
      return "state";
  }
  return "unknown";
}

// Both half types round to nearest even. They use integer arithmetic and no branches that a
// compiler could not turn into selects, so loops over them vectorise on any target.
struct BFloat16 {
  uint16_t bits;

  static constexpr BFloat16 From(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16;
    return {static_cast<uint16_t>((wide & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : rounded)};
  }
  constexpr explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  static constexpr Float16 From(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7FFFFFFF;
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
                               std::bit_cast<uint32_t>(0.5F);
    const uint32_t normal = (magnitude - kRebias + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    uint32_t half = magnitude < std::bit_cast<uint32_t>(0x1p-14F) ? subnormal : normal;
    half = magnitude >= std::bit_cast<uint32_t>(0x1p16F) ? 0x7C00 : half;
    half = magnitude > 0x7F800000 ? 0x7E00 : half;
    return {static_cast<uint16_t>(half | ((wide >> 16) & 0x8000))};
  }
  constexpr explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FFFU;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 2 * kRebias : kRebias);
    return std::bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000U) << 16);
  }

  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

}  // namespace shardkeep
