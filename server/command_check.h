// Keeps a `shardkeep run` out of a job with which it shares only the name.
#pragma once

#include "common/status.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

// It also holds while a job's nodes are still arriving, since two starts under one name could
// otherwise each get some of the other's nodes.
inline absl::Status CheckCommand(const v1::Job& job, const v1::JoinNodeRequest& request) {
  if (request.join() || !job.has_command()) return absl::OkStatus();
  const bool same_script = request.command().script() == job.command().script();
  if (same_script && request.command().arguments() == job.command().arguments()) {
    return absl::OkStatus();
  }
  return Refused("job \"", job.name(), "\" is running with ",
                 same_script ? "different arguments" : "a different script",
                 ". For a job of its own, choose another --job, or wait for that one to end. If ",
                 "this is meant to be part of it, give --join.");
}

}  // namespace shardkeep
