#include "common/sharding/tracked_state.h"

#include "common/base/limits.h"
#include "tests/support/draw.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

TEST(TrackedState, ItsChangesMakeACopyEqualAndAreOnlyWhatHasChanged) {
  Draw draw(0);
  std::string bytes;
  TrackedState own;
  TrackedState copy;
  for (int turn = 0; turn < 60; ++turn) {
    const bool resizes = bytes.empty() || draw.OneIn(2);
    if (resizes) {
      bytes.resize(draw.Between(0, 3) * kChunkBytes + (draw.OneIn(2) ? 0 : draw.Between(0, 9)),
                   'x');
    } else {
      ++bytes[draw.Between(0, static_cast<int>(bytes.size()) - 1)];
    }
    const TrackedState before = own;
    ASSERT_OK(own.Assign(bytes));
    const std::vector<v1::Chunk> changes = own.ChangesSince(before);
    EXPECT_TRUE(resizes || changes.size() == 1);
    for (const v1::Chunk& chunk : changes) ASSERT_OK(copy.Apply(chunk));
    ASSERT_TRUE(copy.Join() == bytes) << turn;
  }
}

TEST(TrackedState, AChunkOutsideItIsRefused) {
  v1::Chunk chunk;
  chunk.set_count(1);
  chunk.set_index(1);
  EXPECT_ERROR(TrackedState().Apply(chunk), "a chunk");
}

}  // namespace
}  // namespace shardkeep
