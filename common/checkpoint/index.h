// A checkpoint's manifest.json. docs/checkpoints.md gives the format.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/checkpoint/files.h"
#include "common/sharding/box.h"
#include "common/sharding/manifest.h"
#include "shardkeep/v1/worker.pb.h"

namespace shardkeep {

struct CheckpointIndex {
  static constexpr int kFormatVersion = 2;
  static constexpr const char* kFileName = "manifest.json";

  // Fails with DATA_LOSS if it is damaged, and is refused if a later release wrote it.
  static absl::StatusOr<CheckpointIndex> Read(const std::filesystem::path& folder);
  absl::Status Write(const std::filesystem::path& folder) const;

  // Refuses another model, naming the first tensor that differs. Returns the index here of each of
  // its tensors, or -1 for one of bytes.
  absl::StatusOr<std::vector<int>> Match(const Manifest& others) const;

  // The lowest that can hold it, so that earlier releases read all that they can.
  int version() const;
  // The first shard of each pipeline stage.
  std::vector<int> StageLeaders() const;

  std::string model;
  Level level = Level::kOsG;
  int64_t steps = 0;
  bool exact = true;                   // Whether it has every trainer's final tracked state.
  Manifest tensors;                    // Without those of bytes.
  std::vector<v1::History> histories;  // By tensor.
  std::vector<FileSummary> shards;     // By member.
  // These are as in Catalog, and each member's cell.
  std::vector<std::vector<Box>> pieces;
  bool prefixed = false;
  std::vector<int> parts;
  std::vector<int> stages;
};

// The keys in a shard.
inline constexpr const char* kTrackedKey = "tracked";
// `piece` is -1 for a tensor that is in one.
std::string KeyOf(v1::Range::Array array, const std::string& tensor, int piece, int64_t offset);

}  // namespace shardkeep
