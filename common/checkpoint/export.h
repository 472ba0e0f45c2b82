#pragma once

#include "common/checkpoint/reader.h"

namespace shardkeep {

// Writes a checkpoint's weights, whole and under all their names, and the first trainer's buffers
// into one safetensors file. It holds one tensor at a time, and replaces `path` only at the end.
absl::Status ExportModel(CheckpointReader& reader, const std::filesystem::path& path);

}  // namespace shardkeep
