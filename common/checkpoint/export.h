#pragma once

#include "common/checkpoint/reader.h"
#include "common/checkpoint/safetensors.h"

namespace shardkeep {

struct ExportOptions {
  std::optional<DType> dtype =
      {};  // The floating-point weights are cast to it, but not the buffers.
  // If it is not 0, a file ends before it would pass this size, and an index lists the files.
  int64_t shard_bytes = 0;
};

struct ExportedTensor {
  StoredTensor stored;
  bool buffer = false;
  std::function<absl::StatusOr<std::string>()> read;  // Returns the values, row-major.
};

// Lists a checkpoint's weights, under all their names, and the first trainer's buffers.
absl::StatusOr<std::vector<ExportedTensor>> ContentsOf(CheckpointReader& reader);

// Writes safetensors. It holds one tensor at a time, and on a file system replaces no file until
// all are written. Returns `path`, or else the index, which is named after it as the files are.
absl::StatusOr<std::filesystem::path> ExportModel(std::vector<ExportedTensor> contents,
                                                  const std::filesystem::path& path,
                                                  const ExportOptions& options = {});

}  // namespace shardkeep
