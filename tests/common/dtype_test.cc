#include "common/sharding/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

namespace shardkeep {
namespace {

// The value of a non-negative, finite bit pattern, by the definition of IEEE 754.
double Decode(int bits, int fraction_bits, int bias) {
  const int exponent = bits >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  return std::ldexp(exponent == 0 ? fraction : fraction + (1 << fraction_bits),
                    std::max(exponent, 1) - bias - fraction_bits);
}

template <typename Half>
void CheckEveryValue(int fraction_bits, int bias) {
  const int infinity = (2 * bias + 1) << fraction_bits;
  for (int bits = 0; bits < infinity; ++bits) {
    const double exact = Decode(bits, fraction_bits, bias);
    const auto value = static_cast<float>(exact);
    ASSERT_EQ(static_cast<float>(Half{static_cast<uint16_t>(bits)}), value);
    ASSERT_EQ(static_cast<float>(Half{static_cast<uint16_t>(bits | 0x8000)}), -value);
    ASSERT_EQ(Half::From(value).bits, bits);
    ASSERT_EQ(Half::From(-value).bits, bits | 0x8000);
    const auto tie = static_cast<float>((exact + Decode(bits + 1, fraction_bits, bias)) / 2);
    ASSERT_EQ(Half::From(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(Half::From(tie).bits, bits + bits % 2);
    ASSERT_EQ(Half::From(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(static_cast<float>(Half::From(-INFINITY)), -INFINITY);
  EXPECT_TRUE(std::isnan(static_cast<float>(Half::From(NAN))));
}

TEST(DType, Float16IsExactAndRoundsToNearestEven) { CheckEveryValue<Float16>(10, 15); }

TEST(DType, BFloat16IsExactAndRoundsToNearestEven) { CheckEveryValue<BFloat16>(7, 127); }

}  // namespace
}  // namespace shardkeep
