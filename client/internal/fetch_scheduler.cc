#include "client/internal/fetch_scheduler.h"

#include <algorithm>
#include <span>

#include "common/status.h"

namespace shardkeep {
namespace {

constexpr size_t kLongestTrace = 1 << 20;

bool Has(const std::vector<int>& buckets, std::optional<int> bucket) {
  return std::find(buckets.begin(), buckets.end(), bucket) != buckets.end();
}

}  // namespace

absl::StatusOr<int> FetchScheduler::Acquire(int bucket, Purpose purpose) {
  const std::vector<int> window = Window(bucket, purpose);
  SK_ASSIGN_OR_RETURN(const bool stalled, IsStalled());
  if (!stalled) {
    // A GPU prefers a collective for any read, since a read from the owners goes through the host.
    const bool checks = started_ && plan_.device() != DeviceKind::kCpu;
    const Mode otherwise = checks ? Mode::kChecked : Mode::kAlone;
    SK_ASSIGN_OR_RETURN(
        const auto slot,
        AcquireInRing(window, purpose == Purpose::kOther ? otherwise : Mode::kTogether));
    if (slot) return *slot;
  }
  const int spare = ring_size();
  if (slots_[spare].bucket != bucket) {
    SK_RETURN_IF_ERROR(AwaitIdle(spare).status());
    SK_RETURN_IF_ERROR(Fetch(bucket, spare, Mode::kAlone));
  }
  SK_RETURN_IF_ERROR(CheckFetched(spare));
  return spare;
}

void FetchScheduler::Forget() {
  for (Slot& slot : slots_) slot.bucket.reset();
}

void FetchScheduler::EndStep() {
  Forget();
  expected_ = std::exchange(trace_, {});
  cursor_ = 0;
}

std::vector<int> FetchScheduler::Window(int bucket, Purpose purpose) {
  std::vector<int> window = {bucket};
  const auto has_room = [&] { return prefetch_ && std::ssize(window) < ring_size(); };
  if (purpose != Purpose::kOther) {
    if ((trace_.empty() || trace_.back() != bucket) && trace_.size() < kLongestTrace) {
      trace_.push_back(bucket);
    }
    // The search wraps around, because each pass of gradient accumulation starts the order again.
    for (size_t skipped = 0; skipped < expected_.size(); ++skipped) {
      if (expected_[(cursor_ + skipped) % expected_.size()] != bucket) continue;
      cursor_ = (cursor_ + skipped) % expected_.size();
      for (size_t next = cursor_ + 1; next < expected_.size() && has_room(); ++next) {
        if (!Has(window, expected_[next])) window.push_back(expected_[next]);
      }
      return window;
    }
  }
  const int stride = purpose == Purpose::kBackward ? -1 : 1;
  for (int next = bucket + stride; next >= 0 && next < plan_.bucket_count() && has_room();
       next += stride) {
    if (!plan_.buckets()[next].fetched()) break;
    window.push_back(next);
  }
  return window;
}

absl::StatusOr<std::optional<int>> FetchScheduler::AcquireInRing(const std::vector<int>& window,
                                                                 Mode mode) {
  const std::span<Slot> ring = std::span(slots_).first(ring_size());
  // Only the next vote confirms what kTogether has fetched, so no other kind of read may use it.
  for (Slot& slot : ring) {
    if (slot.mode == Mode::kTogether && mode != Mode::kTogether) slot.bucket.reset();
  }
  std::optional<int> first;
  for (const int bucket : window) {
    auto slot = std::ranges::find(ring, bucket, &Slot::bucket);
    const bool missing = slot == ring.end();
    if (missing) {
      slot = std::ranges::min_element(ring, {}, [&](const Slot& other) {
        return std::pair(Has(window, other.bucket), other.last_use);
      });
    }
    const auto index = static_cast<int>(slot - ring.begin());
    if (missing) {
      SK_ASSIGN_OR_RETURN(const bool idle, AwaitIdle(index));
      if (!idle) return std::nullopt;
      SK_RETURN_IF_ERROR(Fetch(bucket, index, mode));
    }
    slot->last_use = ++uses_;
    if (!first) first = index;
  }
  SK_ASSIGN_OR_RETURN(const bool idle, AwaitIdle(*first));
  if (!idle) return std::nullopt;
  SK_RETURN_IF_ERROR(CheckFetched(*first));
  return first;
}

absl::StatusOr<bool> FetchScheduler::AwaitIdle(int slot) {
  const absl::Duration timeout =
      slots_[slot].mode == Mode::kAlone ? absl::InfiniteDuration() : kPeerTimeout;
  SK_ASSIGN_OR_RETURN(const auto outcome, worker_.AwaitFetch(slot, timeout));
  slots_[slot].stalled = !outcome;
  return outcome.has_value();
}

absl::StatusOr<bool> FetchScheduler::IsStalled() {
  for (int slot = 0; slot < ring_size(); ++slot) {
    if (!slots_[slot].stalled) continue;
    SK_ASSIGN_OR_RETURN(const auto outcome, worker_.AwaitFetch(slot, absl::ZeroDuration()));
    if (!outcome) return true;
    slots_[slot].stalled = false;
  }
  return false;
}

absl::Status FetchScheduler::CheckFetched(int slot) {
  SK_ASSIGN_OR_RETURN(const auto outcome, worker_.AwaitFetch(slot, absl::InfiniteDuration()));
  if (!outcome->ok()) slots_[slot].bucket.reset();
  return *outcome;
}

absl::Status FetchScheduler::Fetch(int bucket, int slot, Mode mode) {
  slots_[slot].bucket = bucket;
  slots_[slot].mode = mode;
  return worker_.Fetch(bucket, slot, mode);
}

}  // namespace shardkeep
