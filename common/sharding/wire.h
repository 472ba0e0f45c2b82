// Conversions between the project's types and their protocol buffers.
#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "common/sharding/manifest.h"
#include "shardkeep/v1/job.pb.h"
#include "shardkeep/v1/model.pb.h"

namespace shardkeep {

v1::ModelSpec ToProto(const ModelSpec& spec);
// The result still needs Validate.
ModelSpec FromProto(const v1::ModelSpec& proto);

inline std::span<const int> SpanOf(const google::protobuf::RepeatedField<int>& numbers) {
  return {numbers.data(), static_cast<size_t>(numbers.size())};
}

// `status` must be a failure. A very long message is cut short.
v1::Error ToProto(const absl::Status& status);
// The result is always a failure.
absl::Status FromProto(const v1::Error& error);

// Lower-case names, as users see them.
std::string NameOf(v1::MemberState state);
std::string NameOf(v1::ModelPhase phase);
std::string NameOf(v1::Transport transport);

// Whether the member's worker holds a lease, or is about to.
bool HasWorker(const v1::Member& member);
// Whether it has one that has not fallen silent.
bool IsHeard(const v1::Member& member);
// Whether the member's trainer or worker has ended.
bool HasEnded(const v1::Member& member);
bool Allows(const v1::WorkerInfo& worker, v1::Transport transport);

// "rank 1" or "ranks 1, 2"; long lists are cut short.
std::string NameRanks(std::span<const int> ranks);

// Checks that `group` is ascending, lies within the job and contains `rank`.
absl::Status CheckGroup(std::span<const int> group, int rank, int world_size);

// The type of an array's elements, for weights of type `weights`.
constexpr DType DTypeOf(v1::Range::Array array, DType weights) {
  return array == v1::Range::ARRAY_WEIGHTS ? weights : DType::kFloat32;
}

}  // namespace shardkeep
