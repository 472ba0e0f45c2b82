// A checkpoint's manifest.json. docs/checkpoints.md gives the format.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/checkpoint/files.h"
#include "common/sharding/box.h"
#include "common/sharding/manifest.h"
#include "shardkeep/v1/keeping.pb.h"
#include "shardkeep/v1/worker.pb.h"

namespace shardkeep {

struct CheckpointIndex {
  static constexpr int kFormatVersion = 3;
  static constexpr const char* kFileName = "manifest.json";

  // Fails with DATA_LOSS if it is damaged, and is refused if a later release wrote it.
  static absl::StatusOr<CheckpointIndex> Read(const std::filesystem::path& from);
  absl::Status Write(const std::filesystem::path& into) const;

  // Returns the checkpoint's index for each tensor in `others`, or -1 for a tensor of bytes. Fails
  // if they describe another model, and names the first tensor that differs.
  absl::StatusOr<std::vector<int>> Match(const Manifest& others) const;

  // Whether the run of `heir` has written this checkpoint, or continues the training that led to
  // it.
  bool IsInLineage(const v1::Lineage& heir) const;

  // Whether the model is divided into several parts.
  bool divided() const;
  // The oldest format that can hold it: 3 with tensors that are not of floats, or 2 if divided.
  int version() const;
  // The first shard of each pipeline stage.
  std::vector<int> StageLeaders() const;

  std::string model;
  Level level = Level::kOsG;
  int64_t steps = 0;
  bool exact = true;                   // Whether it has every trainer's final tracked state.
  Manifest tensors;                    // Those of DType::kByte are left out.
  std::vector<v1::History> histories;  // By tensor.
  std::vector<FileSummary> shards;     // By member.
  // The first two are as in Catalog. The others hold each member's part and pipeline stage.
  std::vector<std::vector<Box>> pieces;
  bool prefixed = false;
  std::vector<int> parts;
  std::vector<int> stages;

  // These keys are optional, and the first release did not write them.
  std::string folder;  // The name under which it was published, by which a copy is known.
  std::string job;
  v1::Lineage lineage;
  std::optional<bool> finite;  // Whether all its weights are.
};

// Records that the checkpoint `loaded` and its ancestors have become ancestors of `heir`.
void Descend(v1::Lineage& heir, const CheckpointIndex& loaded);

// Returns a name without the parts that PyTorch's compiler and its activation checkpointing put in.
// A checkpoint is written and read by such names, so it loads with or without those wrappers.
std::string PlainName(std::string name);

// The keys in a shard.
inline constexpr const char* kTrackedKey = "tracked";
// `piece` is -1 for a tensor that is not divided into pieces.
std::string KeyOf(v1::Range::Array array, const std::string& tensor, int piece, int64_t offset);

}  // namespace shardkeep
