#include <gtest/gtest.h>

#include "absl/strings/match.h"
#include "client/cli/mps.h"

namespace shardkeep {
namespace {

TEST(Mode, OnlyAGpuWithoutMpsIsEmbeddedUnaskedAndThenItIsExplained) {
  const DeviceInfo alone{.kind = DeviceKind::kCuda, .shareable = false};
  EXPECT_TRUE(ChooseMode("auto", alone).embedded);
  EXPECT_TRUE(absl::StrContains(ChooseMode("auto", alone).reason, "MPS"));
  EXPECT_FALSE(ChooseMode("auto", {.kind = DeviceKind::kCuda}).embedded);
  EXPECT_FALSE(ChooseMode("auto", {}).embedded);
  EXPECT_FALSE(ChooseMode("daemon", alone).embedded);
  EXPECT_TRUE(ChooseMode("embedded", {}).embedded);
}

}  // namespace
}  // namespace shardkeep
