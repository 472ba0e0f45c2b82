// The methods of JobState by which a launcher joins a job, or is kept out of it.
#include <algorithm>
#include <numeric>

#include "common/base/limits.h"
#include "common/net/release.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"
#include "server/job_state.h"

namespace shardkeep {
namespace {

bool KnowsCommand(const v1::Job& job, const v1::CommandDigest& command) {
  return std::ranges::any_of(job.commands(), [&](const v1::CommandDigest& known) {
    return known.script() == command.script() && known.arguments() == command.arguments();
  });
}

// Keeps a `shardkeep run` out of a job with which it shares only the name.
absl::Status CheckCommand(const v1::Job& job, const v1::JoinNodeRequest& request) {
  if (request.join() || job.commands().empty() || KnowsCommand(job, request.command())) {
    return absl::OkStatus();
  }
  const bool same_script = request.command().script() == job.commands(0).script();
  return Refused("job \"", job.name(), "\" is running with ",
                 same_script ? "different arguments" : "a different script",
                 ". For a job of its own, choose another --job, or wait for that one to end. If ",
                 "this is meant to be part of it, give --join.");
}

}  // namespace

absl::Status JobState::CheckRun(const v1::JoinNodeRequest& request) const {
  const std::string& run_id = request.run_id();
  if (run_id.empty() || record_.run_id().empty()) return absl::OkStatus();
  if (run_id != record_.run_id()) {
    if (over()) return absl::OkStatus();
    return TimedOut("waiting for another run of job \"", record_.name(),
                    "\" to end. Stop that one, or choose another --job.");
  }
  // A scheduler still replaces a node that has left. A job that all have finished may be resumed.
  const bool lacks_a_node = std::ranges::count(record_.members(), v1::ROSTER_STATE_REMOVED,
                                               &v1::Member::roster_state) > 0;
  if (IsRetriedBy(request) && !record_.job_failure().has_error() && HasFinished(record_) &&
      lacks_a_node) {
    return absl::OutOfRangeError("this run has finished without this node, so it is not needed.");
  }
  if (!record_.job_failure().gave_up()) return absl::OkStatus();
  return Refused("this run has given up: ", record_.job_failure().error().message(),
                 " Mend the cause, and start the job with another --run-id.");
}

bool JobState::IsRetriedBy(const v1::JoinNodeRequest& request) const {
  return over() && record_.has_trained() && !record_.run_id().empty() &&
         record_.run_id() == request.run_id() && KnowsCommand(record_, request.command());
}

void JobState::ContinueRun(const std::string& run_id) {
  record_.set_run_id(run_id);
  record_.set_has_trained(true);
  record_.set_must_resume(true);
  revisions_.Touch();
}

bool JobState::MayReplaceSilent(const v1::JoinNodeRequest& request) const {
  return std::ranges::none_of(record_.members(), IsHeard) ||
         (CheckRun(request).ok() && CheckCommand(record_, request).ok());
}

absl::StatusOr<v1::JoinNodeResponse> JobState::Apply(const v1::JoinNodeRequest& request) {
  SK_RETURN_IF_ERROR(CheckSize("a request", request));
  SK_RETURN_IF_ERROR(CheckRange("the number of nodes", request.nodes(), 1, kMaxMembers));
  if (request.launcher() == 0) return Invalid("a launcher's id must not be zero.");
  std::vector<int> ranks;
  for (const v1::Member& member : record_.members()) {
    if (member.launcher() == request.launcher()) ranks.push_back(member.rank());
  }
  if (ranks.empty()) {
    const bool running = Recovers(record_);
    // Nodes that are given their places one by one are meant to differ. Any others could belong to
    // two starts under one name.
    if (running || !request.has_node_rank()) SK_RETURN_IF_ERROR(CheckCommand(record_, request));
    SK_ASSIGN_OR_RETURN(
        ranks, running ? RanksOfLatecomer(request.members_per_node()) : RanksOfNode(request));
    if (record_.run_id().empty()) record_.set_run_id(request.run_id());
    if (!running && !KnowsCommand(record_, request.command())) {
      *record_.add_commands() = request.command();
    }
    for (const int rank : ranks) {
      v1::Member& member = Reset(rank, v1::MEMBER_STATE_STARTING, request.start_allowance_ms());
      member.set_launcher(request.launcher());
      member.set_restart_epoch(record_.restart_epoch());
      member.set_master_address(request.master_address());
    }
    if (running || ranks.front() == 0) revisions_.Touch();  // Other nodes wait for the first.
  }
  v1::JoinNodeResponse response;
  *response.mutable_release() = OwnRelease();
  response.mutable_ranks()->Add(ranks.begin(), ranks.end());
  response.set_master_address(record_.master_address());
  response.set_restart_epoch(record_.restart_epoch());
  return response;
}

absl::StatusOr<std::vector<int>> JobState::RanksOfNode(const v1::JoinNodeRequest& request) {
  const int count = request.members_per_node();
  SK_RETURN_IF_ERROR(CheckWorldSize(int64_t{request.nodes()} * count));
  const auto is_free = [&](int node) {
    const auto first = record_.members().begin() + ptrdiff_t{node} * count;
    return std::all_of(first, first + count, [](const v1::Member& member) {
      return member.state() == v1::MEMBER_STATE_ABSENT;
    });
  };

  int node = request.node_rank();
  SK_RETURN_IF_ERROR(CheckIndex("the node rank", node, request.nodes()));
  while (!request.has_node_rank() && node + 1 < request.nodes() && !is_free(node)) ++node;
  if (!is_free(node)) {
    return absl::AlreadyExistsError(
        absl::StrCat("job \"", record_.name(), "\" is running, and node ", node,
                     " is taken. Choose another --job, or wait for this one to end."));
  }
  if (node == 0) {
    record_.set_master_address(request.master_address());
  } else if (is_free(0)) {
    return TimedOut("waiting for node 0 to join job \"", record_.name(), "\".");
  }
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), node * count);
  return ranks;
}

absl::StatusOr<std::vector<int>> JobState::RanksOfLatecomer(int count) {
  SK_RETURN_IF_ERROR(CheckRange("the number of members", count, 1, kMaxMembers));
  std::vector<int> ranks;
  for (const v1::Member& member : record_.members()) {
    if (member.roster_state() == v1::ROSTER_STATE_ACTIVE && !HasWorker(member) &&
        std::ssize(ranks) < count) {
      ranks.push_back(member.rank());
    }
  }
  const int64_t extra = count - std::ssize(ranks);
  if (extra > 0 && !record_.keeping().policy().elastic()) {
    return absl::AlreadyExistsError(absl::StrCat(
        "job \"", record_.name(), "\" is running, and has room for ", ranks.size(),
        " more member(s). Only a loop under optimizer.steps() grows. Choose another --job."));
  }
  SK_RETURN_IF_ERROR(
      CheckRange("the number of members", record_.members_size() + extra, 1, kMaxMembers));
  while (std::ssize(ranks) < count) ranks.push_back(AddSpare());
  return ranks;
}

int JobState::AddSpare() {
  v1::Member& member = *record_.add_members();
  member.set_rank(record_.members_size() - 1);
  member.set_roster_state(v1::ROSTER_STATE_SPARE);
  return member.rank();
}

}  // namespace shardkeep
