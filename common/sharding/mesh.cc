#include "common/sharding/mesh.h"

#include <set>

#include "absl/strings/str_join.h"
#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

std::vector<int> CoordinatesOf(int place, const std::vector<int>& mesh_shape) {
  std::vector<int> coordinates(mesh_shape.size());
  for (size_t axis = mesh_shape.size(); axis-- > 0; place /= mesh_shape[axis]) {
    coordinates[axis] = place % mesh_shape[axis];
  }
  return coordinates;
}

void AppendSpread(std::string* text, const Spread& spread) {
  if (spread.kind == Spread::Kind::kShard) return absl::StrAppend(text, "Shard(", spread.axis, ")");
  absl::StrAppend(text, spread.kind == Spread::Kind::kPartial ? "Partial" : "Replicate");
}

}  // namespace

absl::Status Distribution::Validate(int dimensions, int world_size) const {
  SK_RETURN_IF_ERROR(
      CheckRange("the number of a mesh's axes", std::ssize(mesh_shape), 1, kMaxDimensions));
  int64_t size = 1;
  for (const int extent : mesh_shape) {
    SK_RETURN_IF_ERROR(CheckRange("the length of a mesh's axis", extent, 1, kMaxMembers / size));
    size *= extent;
  }
  if (size != std::ssize(ranks) || size != std::ssize(std::set(ranks.begin(), ranks.end()))) {
    return Invalid(ToString(), " must have ", size, " ranks, each once.");
  }
  for (const int rank : ranks) SK_RETURN_IF_ERROR(CheckIndex("a mesh's rank", rank, world_size));
  if (spreads.size() != mesh_shape.size()) {
    return Invalid(ToString(), " needs one placement for each axis of the mesh.");
  }
  for (const Spread& spread : spreads) {
    if (spread.kind == Spread::Kind::kShard && (spread.axis < 0 || spread.axis >= dimensions)) {
      return Invalid("Shard(", spread.axis, ") is out of range for a tensor of ", dimensions,
                     " dimension(s). Name one of its axes.");
    }
  }
  return absl::OkStatus();
}

std::string Distribution::ToString() const {
  return absl::StrCat("[", absl::StrJoin(spreads, ", ", AppendSpread), "] on the mesh [",
                      absl::StrJoin(ranks, ", "), "] of shape ", absl::StrJoin(mesh_shape, "x"));
}

Box Distribution::PieceAt(int place, const std::vector<int64_t>& shape) const {
  const std::vector<int> coordinates = CoordinatesOf(place, mesh_shape);
  Box piece = Box::Of(shape);
  for (size_t axis = 0; axis < spreads.size(); ++axis) {
    if (spreads[axis].kind != Spread::Kind::kShard) continue;
    piece = piece.Cut(spreads[axis].axis, coordinates[axis], mesh_shape[axis]);
  }
  return piece;
}

int Distribution::IndexAmong(Spread::Kind kind, int place) const {
  const std::vector<int> coordinates = CoordinatesOf(place, mesh_shape);
  int index = 0;
  for (size_t axis = 0; axis < spreads.size(); ++axis) {
    if (spreads[axis].kind == kind) index = index * mesh_shape[axis] + coordinates[axis];
  }
  return index;
}

int Distribution::CountOf(Spread::Kind kind) const {
  return IndexAmong(kind, static_cast<int>(ranks.size()) - 1) + 1;
}

}  // namespace shardkeep
