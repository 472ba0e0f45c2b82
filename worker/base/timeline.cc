#include "worker/base/timeline.h"

#include <algorithm>

namespace shardkeep {

void Timeline::AddSpan(Stage stage, const Span& span, int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  Note({NameOf(stage), span, bytes});
  Totals& totals = totals_[stage];
  totals.bytes += bytes;
  totals.peer_wait_ns += span.peer_wait_ns;
  // A collective waits for its peers before it moves anything.
  for (const Interval& part : busy_[stage].Add({span.start_ns + span.peer_wait_ns, span.end_ns})) {
    totals.busy_ns += part.end - part.start;
    totals.exposed_ns += waits_.Overlap(part);
  }
}

void Timeline::AddTrainerWait(Interval wait) {
  const absl::MutexLock lock(&mutex_);
  for (const Interval& part : waits_.Add(wait)) {
    Note({"blocked", {part.start, part.end}});
    blocked_ns_ += part.end - part.start;
    for (const Stage stage : kStages) totals_[stage].exposed_ns += busy_[stage].Overlap(part);
  }
}

void Timeline::EndStep(Interval step) {
  const absl::MutexLock lock(&mutex_);
  Note({"step", {step.start, step.end}});
  history_.push_back({step.end, totals_});
  if (history_.size() > kRecentSteps + 1) history_.pop_front();
  // Waits are kept longer, since a checkpoint's span is added many steps after it began.
  for (const Stage stage : kStages) busy_[stage].ForgetUntil(history_.front().ns);
}

Timeline::Totals Timeline::Read(Stage stage) const {
  const absl::MutexLock lock(&mutex_);
  return totals_[stage];
}

std::optional<double> Timeline::OverlapRatio(Stage stage) const {
  const absl::MutexLock lock(&mutex_);
  const Totals& before = history_.front().totals[stage];
  const auto busy = static_cast<double>(totals_[stage].busy_ns - before.busy_ns);
  const auto exposed = static_cast<double>(totals_[stage].exposed_ns - before.exposed_ns);
  if (busy == 0) return std::nullopt;
  // A wait that is added late can fall into the window when its busy time does not.
  return std::max(0.0, 1 - exposed / busy);
}

int64_t Timeline::blocked_ns() const {
  const absl::MutexLock lock(&mutex_);
  return blocked_ns_;
}

std::vector<Timeline::Entry> Timeline::Since(int64_t ns) const {
  const absl::MutexLock lock(&mutex_);
  std::vector<Entry> entries;
  std::ranges::copy_if(entries_, std::back_inserter(entries),
                       [&](const Entry& entry) { return entry.span.end_ns >= ns; });
  return entries;
}

void Timeline::Note(const Entry& entry) {
  entries_.push_back(entry);
  if (entries_.size() > kRecentEntries) entries_.pop_front();
}

}  // namespace shardkeep
