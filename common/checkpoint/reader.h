#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "common/checkpoint/index.h"
#include "common/sharding/wire.h"

namespace shardkeep {

// Reads ranges of tensors from a checkpoint, however many members wrote it. It does not verify the
// shards' checksums; VerifyFile does. Tensors are numbered as in the index.
class CheckpointReader {
 public:
  static absl::StatusOr<CheckpointReader> Open(const std::filesystem::path& folder,
                                               CheckpointIndex index);

  const CheckpointIndex& index() const { return index_; }
  // Fills `host` with a tensor's elements from `offset` on, in memory order. Masters that were
  // never made read as zeros.
  absl::Status Read(v1::Range::Array array, int tensor, int64_t offset, std::span<std::byte> host);
  // Like Read, but for the transpose of a row-major matrix.
  absl::Status ReadTransposed(v1::Range::Array array, int tensor, int64_t offset,
                              std::span<std::byte> host);
  // Returns the tracked state of the trainer whose worker wrote this shard.
  absl::StatusOr<std::string> ReadTracked(int shard) const;

 private:
  struct Part {
    int shard;
    int64_t offset;  // In the file.
    int64_t bytes;
  };

  CheckpointReader(std::filesystem::path folder, CheckpointIndex index)
      : folder_(std::move(folder)), index_(std::move(index)), tracked_(index_.shards.size()) {}

  // `offset` is within the piece, which is as for KeyOf.
  absl::Status ReadPiece(v1::Range::Array array, int tensor, int piece, int64_t offset,
                         std::span<std::byte> host);
  std::filesystem::path PathOf(int shard) const { return folder_ / index_.shards[shard].name; }

  std::filesystem::path folder_;
  CheckpointIndex index_;
  // By the key up to its offset, and then by that offset.
  std::map<std::string, std::map<int64_t, Part>> parts_;
  std::vector<Part> tracked_;
};

}  // namespace shardkeep
