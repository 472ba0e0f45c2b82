#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/sharding/box.h"
#include "common/sharding/manifest.h"

namespace shardkeep {

// Lists the tensors of a whole model that is divided into parts, each of which holds some tensors
// or pieces of them. It is a pure function of the parts' manifests. Norms and checkpoints use it to
// count each element once.
struct Catalog {
  struct Part {
    Manifest tensors;
    int stage;
    int rank;  // Used in error messages.
  };
  // Where one part's tensor belongs in the whole model.
  struct Entry {
    int tensor = -1;     // -1 for a tensor of bytes.
    int piece = -1;      // -1 if the tensor is in one piece, or the part holds none of it.
    int copies = 0;      // How many parts hold the same. Zero if this one holds nothing.
    bool first = false;  // Whether it is the first of those.
  };

  // Fails unless the parts of each stage agree on their tensors, and hold all of them together.
  static absl::StatusOr<Catalog> Make(std::span<const Part> parts);

  Manifest tensors;
  std::vector<std::vector<Box>> pieces;     // By tensor. None for one that is in one piece.
  std::vector<std::vector<Entry>> entries;  // By part, and by its tensor.
  // Two stages have used the same name, so all names begin with their stage's prefix.
  bool prefixed = false;

  // A stage without any tensor on a mesh does not say which ranks run it, so each of its parts
  // passes for a stage. Where the other stages have `parts_per_stage` parts, each list below has
  // tensors that may thus be copies of one another.
  int parts_per_stage = 1;
  std::vector<std::vector<int>> lookalikes;
};

std::string PrefixOfStage(int stage);

}  // namespace shardkeep
