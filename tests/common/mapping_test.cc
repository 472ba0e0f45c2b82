#include "common/base/mapping.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "tests/support/expect.h"

namespace shardkeep {
namespace {

TEST(Mapping, PrefaultingKeepsWhatAnotherMappingHasWritten) {
  for (const int64_t size : {1, 4097, 2 << 20, (5 << 20) + 3}) {
    const Mapping own = Must(Mapping::Shared(size));
    const Mapping other =
        Must(Mapping::Import(FileDescriptor(dup(own.descriptor())), Mapping::Access::kReadWrite));
    other.bytes().front() = other.bytes().back() = std::byte{7};
    Prefault(own.bytes().subspan(size / 3));
    other.bytes()[size / 2] = std::byte{7};
    EXPECT_EQ(std::ranges::count(own.bytes(), std::byte{7}), std::min<int64_t>(size, 3)) << size;
    EXPECT_TRUE(std::ranges::equal(own.bytes(), other.bytes())) << size;
  }
}

TEST(Mapping, SmallOnesDoNotEachCountAgainstTheKernelsLimit) {
  const auto count = [] {
    std::ifstream maps("/proc/self/maps");
    return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
  };
  const auto before = count();
  std::vector<Mapping> mappings;
  while (mappings.size() < 2000) mappings.push_back(Must(Mapping::Private(64)));
  EXPECT_LT(count() - before, 200);
}

TEST(Mapping, ASizeThatCannotBeMappedIsAnError) {
  EXPECT_ERROR(Mapping::Private(0), "cannot map 0 bytes");
  EXPECT_ERROR(Mapping::Private(int64_t{1} << 60), "cannot map");
}

}  // namespace
}  // namespace shardkeep
