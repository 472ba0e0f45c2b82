#include "worker/protocol/shard_lifecycle.h"

#include "common/sharding/layout.h"
#include "common/status.h"

namespace shardkeep {

void ShardLifecycle::Begin(std::shared_ptr<State> state, uint64_t generation) {
  Set(current_, {std::move(state), generation});
}

std::vector<std::shared_ptr<ShardLifecycle::State>> ShardLifecycle::Held() const {
  const absl::MutexLock lock(&mutex_);
  std::vector<std::shared_ptr<State>> held = {current_.state, candidate_.state};
  std::erase(held, nullptr);
  return held;
}

uint64_t ShardLifecycle::stored_generation() const {
  const absl::MutexLock lock(&mutex_);
  return current_.generation;
}

bool ShardLifecycle::Supersedes(uint64_t layout_generation) const {
  return stored_generation() > layout_generation;
}

absl::StatusOr<CommitId> ShardLifecycle::NextCommit() const {
  if (!current_.state->Ready()) return absl::InternalError("a shard is not ready for the vote.");
  return Next(last_commit_);
}

absl::Status ShardLifecycle::Commit(CommitId commit, const std::function<absl::Status()>& apply) {
  if (commit == last_commit_) return absl::OkStatus();
  if (commit < last_commit_ || commit > Next(last_commit_)) {
    return absl::InternalError(
        absl::StrCat("commit ", ToWire(commit), " cannot follow ", ToWire(last_commit_), "."));
  }
  last_commit_ = commit;
  damage_ = apply();
  if (current_.state && !current_.state->early()) last_final_ = commit;
  return damage_;
}

// A prepared commit is not dropped here, since another member may have seen it decided.
void ShardLifecycle::EndGeneration(CommitId seen) { seen_ = seen; }

absl::StatusOr<ShardLifecycle::Action> ShardLifecycle::Follow(const v1::Keeping& keeping) {
  const uint64_t stored = keeping.layout().generation();
  if (candidate_.state && candidate_.generation == stored) Set(current_, candidate_);
  if (candidate_.generation != keeping.proposal().generation()) Set(candidate_, {});
  if (current_.generation != stored) Set(current_, {});

  if (keeping.phase() == v1::Keeping::PHASE_RUNNING && current_.state) return Action::kRun;
  if (keeping.phase() != v1::Keeping::PHASE_MOVING) return Action::kReport;
  if (const std::shared_ptr<State> state = current_.state) {
    SK_RETURN_IF_ERROR(Commit(CommitId{keeping.commit_id()}, [&] { return state->Apply(); }));
    state->Drop();
    if (state->early()) state->RollBack();
  }
  return PlaceOf(keeping.proposal(), rank_) && !candidate_.state ? Action::kFill : Action::kAwait;
}

// The old state stays until the new layout is stored, since the move may fail.
void ShardLifecycle::Filled(std::shared_ptr<State> state, const v1::Keeping& keeping) {
  Set(candidate_, {std::move(state), keeping.generation()});
  last_commit_ = CommitId{keeping.commit_id()};
}

v1::Holdings ShardLifecycle::Describe() const {
  v1::Holdings holdings;
  holdings.set_applied(ToWire(last_commit_));
  holdings.set_seen(ToWire(seen()));
  holdings.set_prepared(current_.state && current_.state->Ready());
  for (const Kept* kept : {&current_, &candidate_}) {
    if (!kept->state || !damage_.ok()) continue;
    v1::Holdings::Shards& shards = *holdings.add_layouts();
    shards.set_generation(kept->generation);
    for (const int place : kept->state->places()) shards.add_places(place);
  }
  return holdings;
}

// A commit that is only prepared is not dropped, since a later attempt to save may want it.
absl::StatusOr<std::shared_ptr<ShardLifecycle::State>> ShardLifecycle::AtCommit(
    uint64_t layout_generation, CommitId commit) {
  SK_RETURN_IF_ERROR(damage_);
  const Kept& kept = current_.generation == layout_generation ? current_ : candidate_;
  if (!kept.state || kept.generation != layout_generation ||
      (commit != last_commit_ && !kept.state->Ready())) {
    return Refused("this worker does not hold that state.");
  }
  SK_RETURN_IF_ERROR(Commit(commit, [&] { return kept.state->Apply(); }));
  if (!kept.state->early()) return kept.state;
  kept.state->Drop();
  kept.state->RollBack();
  return kept.state;
}

void ShardLifecycle::Set(Kept& kept, Kept value) {
  const absl::MutexLock lock(&mutex_);
  std::swap(kept, value);  // The old state is freed after the lock is released.
}

}  // namespace shardkeep
