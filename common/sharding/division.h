// Divides the members of a model on a mesh. A part is the members that train the same tensors, such
// as one pipeline stage. It consists of shard groups, each of which shards one copy of those
// tensors. A member's cell names its part, shard group and stage.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

using Cells = google::protobuf::RepeatedPtrField<v1::Cell>;

// In a count of sync rounds, these bits count a part's own rounds since the last one of all parts.
inline constexpr uint64_t kSyncsOfAPart = 0xFFFFFFFF;

// Checks that the members' ties fit together, and derives their cells, without the digests. Both
// arguments are by place in the group. Returns none if all members are one shard group.
absl::StatusOr<Cells> Divide(std::span<const int> ranks, std::span<const v1::Ties> ties);

// Who works with whom in a model's group. Members are named by their index in that group.
class Division {
 public:
  // Without cells, it is one shard group of `size` members.
  Division(const Cells& cells, int size);

  int size() const { return static_cast<int>(cells_.size()); }
  const v1::Cell& cell(int member) const { return cells_[member]; }
  int parts() const { return static_cast<int>(leaders_.size()); }
  // The first member of each part.
  const std::vector<int>& leaders() const { return leaders_; }

  // These two are ascending.
  std::vector<int> PartOf(int member) const;
  std::vector<int> ShardGroupOf(int member) const;
  // The member's index in its shard group, which is the slice that it owns.
  int SliceOf(int member) const;
  // The members that own the same slices, in the order of their shard groups.
  std::vector<int> SameSliceOwners(int member) const;

 private:
  std::vector<v1::Cell> cells_;
  std::vector<int> leaders_;
};

// Sets each holder's `twin_of` to another in its shard group, if there is one. See ChooseTwins.
void AssignTwins(std::span<const std::string> domains, const Cells& cells, v1::Layout& layout);

// The holders of `layout` that are in the shard group of `rank`, as a layout of their own.
v1::Layout ShardLayoutOf(const v1::Layout& layout, const Cells& cells, int rank);

}  // namespace shardkeep
