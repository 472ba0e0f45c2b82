// Keeps a `shardkeep run` out of a job with which it shares only the name.
#pragma once

#include <algorithm>

#include "common/status.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

inline bool KnowsCommand(const v1::Job& job, const v1::CommandDigest& command) {
  return std::ranges::any_of(job.commands(), [&](const v1::CommandDigest& known) {
    return known.script() == command.script() && known.arguments() == command.arguments();
  });
}

inline absl::Status CheckCommand(const v1::Job& job, const v1::JoinNodeRequest& request) {
  if (request.join() || job.commands().empty() || KnowsCommand(job, request.command())) {
    return absl::OkStatus();
  }
  const bool same_script = request.command().script() == job.commands(0).script();
  return Refused("job \"", job.name(), "\" is running with ",
                 same_script ? "different arguments" : "a different script",
                 ". For a job of its own, choose another --job, or wait for that one to end. If ",
                 "this is meant to be part of it, give --join.");
}

}  // namespace shardkeep
