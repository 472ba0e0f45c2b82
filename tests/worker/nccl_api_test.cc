// The project declares NCCL's types for itself. This holds them against the real header.
#include "worker/collectives/nccl/nccl_api.h"

#include <gtest/gtest.h>
#include <nccl.h>

#include <cstring>

#include "tests/support/expect.h"

namespace shardkeep {
namespace {

TEST(NcclApi, ValuesAndLayoutsAreThoseOfTheHeader) {
  EXPECT_EQ(static_cast<int>(NcclResult::kSuccess), ncclSuccess);
  EXPECT_EQ(static_cast<int>(NcclResult::kInProgress), ncclInProgress);
  EXPECT_EQ(static_cast<int>(NcclType::kByte), ncclUint8);
  EXPECT_EQ(static_cast<int>(NcclType::kFloat32), ncclFloat32);
  EXPECT_EQ(static_cast<int>(NcclType::kFloat64), ncclFloat64);
  EXPECT_EQ(kNcclSum, ncclSum);
  EXPECT_EQ(sizeof(NcclId), sizeof(ncclUniqueId));

  const NcclConfig ours;
  ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  theirs.size = sizeof ours;
  theirs.version = NCCL_VERSION(2, 18, 1);
  theirs.blocking = 0;
  using Bytes = std::array<char, sizeof ours>;
  Bytes expected{};
  std::memcpy(expected.data(), &theirs, sizeof ours);
  EXPECT_EQ(std::bit_cast<Bytes>(ours), expected);
}

TEST(NcclApi, TheRealLibraryLoadsWithoutAGpu) {
  setenv("SHARDKEEP_NCCL", NCCL_LIBRARY, 1);
  EXPECT_EQ(Must(LoadNccl())->GetErrorString(NcclResult::kInProgress),
            "NCCL operation in progress");
}

}  // namespace
}  // namespace shardkeep
