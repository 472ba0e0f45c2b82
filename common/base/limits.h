// Limits on what a request may hold. docs/operating.md lists them for users.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace shardkeep {

inline constexpr int kMaxMessageBytes = 32 << 20;
inline constexpr int kMaxNameBytes = 128;
inline constexpr int kMaxTextBytes = 4096;
inline constexpr int kMaxPort = 65535;
inline constexpr int kMaxJobs = 256;
inline constexpr int kMaxMembers = 4096;
inline constexpr int kMaxGroups = 4096;
inline constexpr int kMaxModelsPerGroup = 256;
inline constexpr int kMaxModelsPerTrainer = 256;
inline constexpr int kMaxTensors = 100'000;
inline constexpr int kMaxTensorNameBytes = 1024;
inline constexpr int kMaxDimensions = 16;
inline constexpr int64_t kMaxElements = int64_t{1} << 42;
inline constexpr int kMaxBuckets = 200'000;
inline constexpr int64_t kMaxRangeElements = 1 << 20;
inline constexpr int kChunkBytes = 1 << 18;
inline constexpr int kMaxChunks = 1 << 14;
inline constexpr int kMaxCollectiveBytes = 16 << 20;
inline constexpr int kMaxBroadcastGroups = 16;
inline constexpr int kMaxRendezvousBytes = 64 << 20;

// Checks the name of a job or model: not empty, within the limit, and free of control characters.
absl::Status CheckName(absl::string_view what, absl::string_view name);

// Checks that `value` lies in [low, high].
absl::Status CheckRange(absl::string_view what, int64_t value, int64_t low, int64_t high);

// Checks that `index` can index something of `size` entries.
absl::Status CheckIndex(absl::string_view what, int64_t index, size_t size);

}  // namespace shardkeep
