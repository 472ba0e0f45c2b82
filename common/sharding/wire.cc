#include "common/sharding/wire.h"

#include <algorithm>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

std::string Shorten(absl::string_view name, absl::string_view prefix) {
  return absl::AsciiStrToLower(absl::StripPrefix(name, prefix));
}

}  // namespace

v1::ModelSpec ToProto(const ModelSpec& spec) {
  v1::ModelSpec proto;
  proto.set_name(spec.name);
  proto.set_level(static_cast<v1::Level>(spec.level));
  proto.set_bucket_cap(spec.bucket_cap);
  proto.set_broadcast_groups(spec.broadcast_groups);
  proto.set_device(static_cast<v1::DeviceKind>(spec.device));
  proto.set_reduce_dtype(static_cast<v1::DType>(spec.reduce_dtype));
  proto.set_offload(spec.offload);
  proto.set_moments(spec.moments);
  proto.set_shard_groups(spec.shard_groups);
  proto.set_reshard_channel(spec.reshard_channel);
  for (const TensorSpec& tensor : spec.tensors) {
    v1::TensorSpec& out = *proto.add_tensors();
    out.set_name(tensor.name);
    out.mutable_aliases()->Add(tensor.aliases.begin(), tensor.aliases.end());
    out.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    out.mutable_strides()->Add(tensor.strides.begin(), tensor.strides.end());
    out.set_dtype(static_cast<v1::DType>(tensor.dtype));
    out.set_trainable(tensor.trainable);
    out.set_whole(tensor.whole);
    out.set_element_type(tensor.element_type);
    out.set_in_trainers(tensor.in_trainers);
    if (!tensor.portion) continue;
    const auto& [whole, origin] = *tensor.portion;
    out.mutable_portion()->mutable_whole()->Add(whole.begin(), whole.end());
    out.mutable_portion()->mutable_origin()->Add(origin.begin(), origin.end());
  }
  return proto;
}

ModelSpec FromProto(const v1::ModelSpec& proto) {
  ModelSpec spec{.name = proto.name(),
                 .tensors = {},
                 .level = static_cast<Level>(proto.level()),
                 .bucket_cap = proto.bucket_cap(),
                 .broadcast_groups = proto.broadcast_groups(),
                 .device = static_cast<DeviceKind>(proto.device()),
                 .reduce_dtype = static_cast<DType>(proto.reduce_dtype()),
                 .offload = proto.offload(),
                 .moments = proto.moments(),
                 .shard_groups = proto.shard_groups(),
                 .reshard_channel = proto.reshard_channel()};
  for (const v1::TensorSpec& tensor : proto.tensors()) {
    spec.tensors.push_back({.name = tensor.name(),
                            .shape = {tensor.shape().begin(), tensor.shape().end()},
                            .dtype = static_cast<DType>(tensor.dtype()),
                            .trainable = tensor.trainable(),
                            .strides = {tensor.strides().begin(), tensor.strides().end()},
                            .aliases = {tensor.aliases().begin(), tensor.aliases().end()},
                            .whole = tensor.whole(),
                            .element_type = tensor.element_type(),
                            .in_trainers = tensor.in_trainers()});
    if (!tensor.has_portion()) continue;
    const v1::Portion& portion = tensor.portion();
    spec.tensors.back().portion = {{portion.whole().begin(), portion.whole().end()},
                                   {portion.origin().begin(), portion.origin().end()}};
  }
  return spec;
}

v1::Error ToProto(const absl::Status& status) {
  absl::string_view message = status.message();
  size_t length = std::min<size_t>(message.size(), kMaxTextBytes);
  // A string field must be valid UTF-8, so never cut before a continuation byte.
  while (length > 0 && length < message.size() && (message[length] & 0xC0) == 0x80) --length;
  v1::Error error;
  error.set_code(static_cast<int>(status.code()));
  error.set_message(std::string(message.substr(0, length)));
  return error;
}

absl::Status FromProto(const v1::Error& error) {
  const bool known =
      error.code() > 0 && error.code() <= static_cast<int>(absl::StatusCode::kUnauthenticated);
  return {known ? static_cast<absl::StatusCode>(error.code()) : absl::StatusCode::kUnknown,
          error.message()};
}

std::string NameOf(v1::MemberState state) {
  return Shorten(v1::MemberState_Name(state), "MEMBER_STATE_");
}

std::string NameOf(v1::ModelPhase phase) {
  return Shorten(v1::ModelPhase_Name(phase), "MODEL_PHASE_");
}

std::string NameOf(v1::Transport transport) {
  return Shorten(v1::Transport_Name(transport), "TRANSPORT_");
}

bool HasWorker(const v1::Member& member) {
  return member.state() != v1::MEMBER_STATE_ABSENT && member.state() != v1::MEMBER_STATE_STOPPED &&
         member.state() != v1::MEMBER_STATE_LOST;
}

bool IsHeard(const v1::Member& member) { return HasWorker(member) && !member.silent(); }

bool HasEnded(const v1::Member& member) { return member.ended_revision() != 0; }

bool Allows(const v1::WorkerInfo& worker, v1::Transport transport) {
  return std::count(worker.transports().begin(), worker.transports().end(), transport) > 0;
}

std::string NameRanks(std::span<const int> ranks) {
  constexpr size_t kShown = 16;
  const std::span<const int> shown = ranks.first(std::min(ranks.size(), kShown));
  return absl::StrCat(
      ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(shown, ", "),
      ranks.size() > kShown ? absl::StrCat(" and ", ranks.size() - kShown, " more") : "");
}

absl::Status CheckGroup(std::span<const int> group, int rank, int world_size) {
  for (const int member : group) {
    SK_RETURN_IF_ERROR(CheckIndex("a rank in the group", member, world_size));
  }
  if (std::adjacent_find(group.begin(), group.end(), std::greater_equal<>()) != group.end()) {
    return Invalid("the group of ", NameRanks(group), " must list each rank once, ascending.");
  }
  if (!std::binary_search(group.begin(), group.end(), rank)) {
    return Invalid("rank ", rank, " is not in the group of ", NameRanks(group),
                   ". Only a group's members may open a model in it.");
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
