#include "common/sharding/patch.h"

#include "tests/support/draw.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

TEST(Patch, TurnsTheOldValuesIntoTheNew) {
  Draw draw(0);
  for (int round = 0; round < 300; ++round) {
    const int unit = 1 << draw.Between(0, 2);
    const int count = draw.Between(1, 700);
    std::vector<std::byte> before(static_cast<size_t>(count) * unit);
    for (std::byte& value : before) value = static_cast<std::byte>(draw.Between(0, 255));
    std::vector<std::byte> after = before;
    const int flips = draw.Between(0, round % 2 == 0 ? 5 : 2 * count);
    for (int i = 0; i < flips; ++i) after[draw.Between(0, count * unit - 1)] ^= std::byte{0x80};

    std::vector<uint64_t> changed(BitmapWords(count), ~uint64_t{0});
    MarkChanges(before, after, unit, changed);
    const v1::Patch patch = PatchOf(after, unit, changed);
    EXPECT_OK(CheckPatch(patch, count, unit));
    EXPECT_TRUE(unit == 1 || patch.values().size() <= size_t{2} * flips * unit);
    const char* value = patch.values().data();
    for (const int64_t offset : OffsetsIn(patch, unit)) {
      std::memcpy(&before[offset * unit], std::exchange(value, value + unit), unit);
    }
    EXPECT_EQ(before, after);
  }
}

TEST(Patch, ThatReachesPastItsRunIsRefused) {
  v1::Patch patch;
  patch.set_gaps("\x04");
  patch.set_values("ab");
  EXPECT_OK(CheckPatch(patch, 5, 2));
  EXPECT_ERROR(CheckPatch(patch, 4, 2), "does not fit");
  EXPECT_ERROR(CheckPatch(patch, 5, 4), "does not fit");
}

}  // namespace
}  // namespace shardkeep
