#pragma once

#include "shardkeep/v1/peer.pb.h"
#include "shardkeep/v1/worker.pb.h"
#include "worker/state/shard_store.h"

namespace shardkeep {

inline constexpr const char* kSameWrites =
    "Write weights and optimizer state alike on every rank, and draw random values for them from "
    "a generator that all ranks have seeded alike.";

// Returns a ballot with all that must be equal on every member for `step` to commit: the parameter
// groups, their options, and what has been done to the gradients and to the optimizer's state.
v1::Ballot ClaimsFor(const v1::Step& step, ShardStore& store, bool loaded_state);

// Adds the claims on the parameter groups and their options.
void ClaimGroups(const google::protobuf::RepeatedPtrField<v1::ParameterGroup>& groups,
                 v1::Ballot& ballot);

// Adds the claim on the weights in the arena, given checksums of some of them.
void ClaimWeights(std::span<const double> checksums, v1::Ballot& ballot);

// Returns a ballot whose vote is refused unless all members give the same `value` for `topic`.
v1::Ballot Claiming(std::string topic, std::string value, std::string remedy);

}  // namespace shardkeep
