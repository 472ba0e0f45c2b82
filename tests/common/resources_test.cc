#include "common/base/resources.h"

#include <fstream>
#include <map>

#include "common/base/temporary_directory.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

// Returns the memory and the cores on a host with these files, and with 1,024,000 bytes available.
std::pair<int64_t, int> ResourcesWith(std::map<std::string, std::string> files) {
  const TemporaryDirectory root = Must(TemporaryDirectory::Make());
  files["proc/meminfo"] = "MemTotal: 2000 kB\nMemAvailable: 1000 kB\n";
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text;
  }
  return {AvailableMemory(root.path()), AvailableCores(root.path())};
}

TEST(ResourcesTest, AnAllocationLimitsTheGroupsBelowIt) {
  EXPECT_EQ(ResourcesWith({{"proc/self/cgroup", "0::/job/step\n"},
                           {"sys/fs/cgroup/job/memory.max", "5000\n"},
                           {"sys/fs/cgroup/job/memory.stat", "anon 1000\nfile 900\nshmem 30\n"},
                           {"sys/fs/cgroup/job/cpu.max", "150000 100000\n"},
                           {"sys/fs/cgroup/job/step/memory.max", "max\n"},
                           {"sys/fs/cgroup/job/step/cpu.max", "max 100000\n"}}),
            std::pair(int64_t{3970}, 1));
}

TEST(ResourcesTest, AContainerUnderVersionOneSeesItsGroupAsTheRoot) {
  EXPECT_EQ(ResourcesWith({{"proc/self/cgroup", "4:memory:/pods/a\n3:cpu,cpuacct:/pods/a\n0::/\n"},
                           {"sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"},
                           {"sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 700\n"},
                           {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"},
                           {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            std::pair(int64_t{4300}, 1));
}

TEST(ResourcesTest, WithoutLimitsTheHostDecides) {
  EXPECT_EQ(ResourcesWith({{"proc/self/cgroup", "4:memory:/\n3:cpu:/\n"},
                           {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"},
                           {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                           {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
            std::pair(int64_t{1024000}, ResourcesWith({}).second));
}

}  // namespace
}  // namespace shardkeep
