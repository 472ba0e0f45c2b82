// Looks up who holds a kept model's state. A member's place is its index in the layout.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

std::vector<int> RanksOf(const v1::Layout& layout);
std::optional<int> PlaceOf(const v1::Layout& layout, int rank);
// The place of the member that holds a copy of the slices of `place`.
std::optional<int> TwinOf(const v1::Layout& layout, int place);

// Whether the worker that was given this holder's shards is still a member.
bool Holds(const v1::Job& job, const v1::Layout::Holder& holder);
// Returns the place of a shard of the kept model that has no copy, or would have none without the
// members of these ranks.
std::optional<int> FindLostShard(const v1::Job& job, const std::set<int>& without = {});

// The members whose trainers make up the job, ascending.
std::vector<int> RosterOf(const v1::Job& job);
// Whether all their scripts have ended normally.
bool HasFinished(const v1::Job& job);

// Takes the failure domain of each of two or more members, and returns for each the place of the
// member whose twin it holds. Every member has one twin, which is in another domain unless one has
// most of the members.
std::vector<int> ChooseTwins(std::span<const std::string> domains);

// Whether members that end may be started again.
inline bool Recovers(const v1::Job& job) {
  return job.has_keeping() || job.job_failure().falls_back();
}

}  // namespace shardkeep
