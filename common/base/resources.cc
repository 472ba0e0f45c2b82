#include "common/base/resources.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <vector>

#include "absl/strings/str_split.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

// Returns the number after the word `key` in a file, or at its start if there is no key.
std::optional<int64_t> ReadNumber(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// Returns the folders of this process's groups for a controller, and of all their ancestors. In a
// container only the first of them may exist, and is then the container's own.
std::vector<fs::path> ControlGroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool is_v2 = fields[1].empty();
    if (!is_v2 && std::ranges::count(controllers, controller) == 0) continue;
    folders.push_back(root / "sys/fs/cgroup" / (is_v2 ? "" : controller));
    for (const fs::path& name : fs::path(fields[2]).relative_path()) {
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

}  // namespace

int64_t AvailableMemory(const fs::path& root) {
  const auto available_kib = ReadNumber(root / "proc/meminfo", "MemAvailable:");
  int64_t available = available_kib ? *available_kib * 1024 : std::numeric_limits<int64_t>::max();
  for (const fs::path& group : ControlGroups(root, "memory")) {
    const auto stat = [&](const char* key) {
      return ReadNumber(group / "memory.stat", key).value_or(0);
    };
    // The page cache counts towards a group's usage too, but the kernel can reclaim it.
    if (const auto limit = ReadNumber(group / "memory.max")) {
      available = std::min(available, *limit - stat("anon") - stat("shmem"));
    } else if (const auto v1_limit = ReadNumber(group / "memory.limit_in_bytes")) {
      available = std::min(available, *v1_limit - stat("total_rss") - stat("total_shmem"));
    }
  }
  return available;
}

int AvailableCores(const fs::path& root) {
  cpu_set_t allowed{};
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  for (const fs::path& group : ControlGroups(root, "cpu")) {
    int64_t quota = ReadNumber(group / "cpu.cfs_quota_us").value_or(0);
    int64_t period = ReadNumber(group / "cpu.cfs_period_us").value_or(0);
    if (std::ifstream v2(group / "cpu.max"); v2.is_open()) v2 >> quota >> period;
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

}  // namespace shardkeep
