#pragma once

#include "common/checkpoint/reader.h"

namespace shardkeep {

struct ExportOptions {
  std::optional<DType> dtype =
      {};  // The floating-point weights are cast to it, but not the buffers.
  // If it is not 0, a file ends before it would pass this size, and an index lists the files.
  int64_t shard_bytes = 0;
};

// Writes a checkpoint's weights, whole and under all their names, and the first trainer's buffers
// as safetensors. It holds one tensor at a time, and replaces no file until all are written.
// Returns `path`, or else the index, which is named after it as the files are.
absl::StatusOr<std::filesystem::path> ExportModel(CheckpointReader& reader,
                                                  const std::filesystem::path& path,
                                                  const ExportOptions& options = {});

}  // namespace shardkeep
