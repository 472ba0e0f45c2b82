#include "worker/custody.h"

#include "common/layout.h"
#include "common/status.h"

namespace shardkeep {

void Custody::Begin(std::shared_ptr<State> state, uint64_t generation) {
  Set(current_, {std::move(state), generation});
}

std::shared_ptr<Custody::State> Custody::current() const { return current_.state; }

std::vector<std::shared_ptr<Custody::State>> Custody::Held() const {
  const absl::MutexLock lock(&mutex_);
  std::vector<std::shared_ptr<State>> held = {current_.state, candidate_.state};
  std::erase(held, nullptr);
  return held;
}

absl::StatusOr<uint64_t> Custody::Promise() const {
  if (!current_.state->Ready()) return absl::InternalError("a vote came before its twin's data.");
  return version_ + 1;
}

absl::Status Custody::Commit(uint64_t version, const std::function<absl::Status()>& apply) {
  if (version == version_) return absl::OkStatus();
  if (version < version_ || version > version_ + 1) {
    return absl::InternalError(absl::StrCat("commit ", version, " cannot follow ", version_, "."));
  }
  version_ = version;
  return apply();
}

// What was promised stays, since another member may have seen it commit.
void Custody::Fence(uint64_t seen) { seen_ = seen; }

absl::StatusOr<Custody::Duty> Custody::Follow(const v1::Keeping& keeping) {
  const uint64_t stored = keeping.layout().generation();
  if (candidate_.state && candidate_.generation == stored) Set(current_, candidate_);
  if (candidate_.generation != keeping.proposal().generation()) Set(candidate_, {});
  if (current_.generation != stored) Set(current_, {});

  if (keeping.phase() == v1::Keeping::PHASE_RUNNING && current_.state) return Duty::kRun;
  if (keeping.phase() != v1::Keeping::PHASE_MOVING) return Duty::kReport;
  if (const std::shared_ptr<State> state = current_.state) {
    SK_RETURN_IF_ERROR(Commit(keeping.version(), [&] { return state->Apply(); }));
    state->Drop();
  }
  return PlaceOf(keeping.proposal(), rank_) && !candidate_.state ? Duty::kFill : Duty::kAwait;
}

// The old state stays until the new layout is stored, since the move may fail.
void Custody::Filled(std::shared_ptr<State> state, const v1::Keeping& keeping) {
  Set(candidate_, {std::move(state), keeping.generation()});
  version_ = keeping.version();
}

void Custody::Set(Kept& kept, Kept value) {
  const absl::MutexLock lock(&mutex_);
  std::swap(kept, value);  // The old is freed after the lock.
}

}  // namespace shardkeep
