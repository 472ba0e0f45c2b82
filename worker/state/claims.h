#pragma once

#include "shardkeep/v1/peer.pb.h"
#include "shardkeep/v1/worker.pb.h"
#include "worker/state/shard_store.h"

namespace shardkeep {

// Returns a ballot with all that must be equal on every member for `step` to commit: the parameter
// groups, their options, and what has been done to the gradients and to the optimizer's state.
v1::Ballot ClaimsFor(const v1::Step& step, ShardStore& store, bool loaded_state);

// Returns a ballot whose vote is refused unless all members give the same `value` for `topic`.
v1::Ballot Claiming(std::string topic, std::string value, std::string remedy);

}  // namespace shardkeep
