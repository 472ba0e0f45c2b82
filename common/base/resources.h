// How much of the host this process may use, within the limits of its container or allocation.
#pragma once

#include <cstdint>
#include <filesystem>

namespace shardkeep {

// Both heed the process's own control group and all above it, under cgroup v1 and v2. Only tests
// give another `root` for /proc and /sys.
int64_t AvailableMemory(const std::filesystem::path& root = "/");
int AvailableCores(const std::filesystem::path& root = "/");

}  // namespace shardkeep
