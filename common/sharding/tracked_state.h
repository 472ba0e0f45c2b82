#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "shardkeep/v1/model.pb.h"

namespace shardkeep {

// The opaque bytes that a trainer commits with each step. They are kept in shared chunks, so that a
// copy is cheap and a change costs only the chunks that it touches.
class TrackedState {
 public:
  absl::Status Assign(absl::string_view bytes);
  absl::Status Apply(const v1::Chunk& chunk);

  std::string Join() const;
  int chunk_count() const { return static_cast<int>(chunks_.size()); }
  // Index 0 is valid even if the state is empty.
  v1::Chunk ChunkAt(int index) const;
  // The chunks that make `base` equal to this state when they are applied to it.
  std::vector<v1::Chunk> ChangesSince(const TrackedState& base) const;

 private:
  std::vector<std::shared_ptr<const std::string>> chunks_;  // Null for an empty one.
};

}  // namespace shardkeep
