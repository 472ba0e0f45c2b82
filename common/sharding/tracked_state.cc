#include "common/sharding/tracked_state.h"

#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {

absl::Status TrackedState::Assign(absl::string_view bytes) {
  SK_RETURN_IF_ERROR(CheckRange("the size of the tracked state", std::ssize(bytes), 0,
                                int64_t{kMaxChunks} * kChunkBytes));
  chunks_.resize((bytes.size() + kChunkBytes - 1) / kChunkBytes);
  for (size_t index = 0; index < chunks_.size(); ++index) {
    const absl::string_view part = bytes.substr(index * kChunkBytes, kChunkBytes);
    auto& chunk = chunks_[index];
    if (!chunk || *chunk != part) chunk = std::make_shared<const std::string>(part);
  }
  return absl::OkStatus();
}

absl::Status TrackedState::Apply(const v1::Chunk& chunk) {
  SK_RETURN_IF_ERROR(CheckRange("the number of chunks", chunk.count(), 0, kMaxChunks));
  SK_RETURN_IF_ERROR(CheckIndex("a chunk", chunk.index(), std::max(chunk.count(), 1)));
  SK_RETURN_IF_ERROR(CheckRange("a chunk's size", std::ssize(chunk.values()), 0, kChunkBytes));
  chunks_.resize(chunk.count());
  if (chunk.count() > 0)
    chunks_[chunk.index()] = std::make_shared<const std::string>(chunk.values());
  return absl::OkStatus();
}

std::string TrackedState::Join() const {
  std::string bytes;
  for (const auto& chunk : chunks_) {
    if (chunk) bytes += *chunk;
  }
  return bytes;
}

v1::Chunk TrackedState::ChunkAt(int index) const {
  v1::Chunk chunk;
  chunk.set_count(chunk_count());
  chunk.set_index(index);
  if (index >= 0 && index < chunk.count() && chunks_[index]) chunk.set_values(*chunks_[index]);
  return chunk;
}

std::vector<v1::Chunk> TrackedState::ChangesSince(const TrackedState& base) const {
  std::vector<v1::Chunk> changes;
  for (int index = 0; index < std::ssize(chunks_); ++index) {
    if (index >= std::ssize(base.chunks_) || chunks_[index] != base.chunks_[index]) {
      changes.push_back(ChunkAt(index));
    }
  }
  if (changes.empty() && chunks_.size() != base.chunks_.size()) changes.push_back(ChunkAt(0));
  return changes;
}

}  // namespace shardkeep
