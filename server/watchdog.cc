#include "server/watchdog.h"

#include <algorithm>

#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

constexpr int kTimeoutsForARestart = 3;

bool IsExpected(const v1::Member& member) {
  return member.roster_state() == v1::ROSTER_STATE_ACTIVE && IsHeard(member) && !HasEnded(member);
}

}  // namespace

void Watchdog::Hear(int rank, const v1::Progress& progress) {
  Trainer& trainer = trainers_[rank];
  if (progress.requests() != trainer.progress.requests() || progress.waiting_ms() > 0) {
    trainer.idle = trainer.awaited = absl::ZeroDuration();
  }
  if (trainer.restarted_at && progress.steps() > *trainer.restarted_at)
    trainer.restarted_at.reset();
  trainer.progress = progress;
}

void Watchdog::OnRestart(int rank) { trainers_[rank] = {.restarted_at = MostSteps()}; }

void Watchdog::Advance(absl::Duration elapsed) {
  longest_wait_ = LongestWait();
  for (const v1::Member& member : job_.members()) {
    Trainer& trainer = trainers_[member.rank()];
    if (!IsExpected(member) || trainer.progress.waiting_ms() > 0) continue;
    trainer.idle += elapsed;
    if (longest_wait_ == absl::ZeroDuration()) continue;
    trainer.awaited = std::max(trainer.awaited + elapsed, std::min(longest_wait_, trainer.idle));
  }
}

std::vector<int> Watchdog::Hung(absl::Duration timeout) const {
  std::vector<int> ranks;
  for (const auto& [rank, trainer] : trainers_) {
    const absl::Duration limit = timeout * (trainer.restarted_at ? kTimeoutsForARestart : 1);
    if (IsExpected(job_.members(rank)) && trainer.awaited >= limit) ranks.push_back(rank);
  }
  return ranks;
}

v1::Progress Watchdog::ProgressOf(int rank) const {
  const auto found = trainers_.find(rank);
  if (found == trainers_.end()) return {};
  v1::Progress progress = found->second.progress;
  const bool awaited = longest_wait_ > absl::ZeroDuration() && IsExpected(job_.members(rank));
  progress.set_awaited_ms(awaited ? absl::ToInt64Milliseconds(found->second.awaited) : 0);
  if (!IsExpected(job_.members(rank))) progress.clear_waiting_ms();
  return progress;
}

absl::Duration Watchdog::LongestWait() const {
  int64_t longest = 0;
  for (const auto& [rank, trainer] : trainers_) {
    if (IsExpected(job_.members(rank))) longest = std::max(longest, trainer.progress.waiting_ms());
  }
  return absl::Milliseconds(longest);
}

int64_t Watchdog::MostSteps() const {
  int64_t steps = job_.keeping().steps();
  for (const auto& [rank, trainer] : trainers_) steps = std::max(steps, trainer.progress.steps());
  return steps;
}

}  // namespace shardkeep
