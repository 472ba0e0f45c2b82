#include "client/internal/gradient_scheduler.h"

#include <algorithm>

#include "common/status.h"

namespace shardkeep {

GradientScheduler::GradientScheduler(const Plan& plan, std::vector<bool> trainable,
                                     std::byte* arena, Worker& worker)
    : plan_(plan),
      arena_(arena),
      worker_(worker),
      trainable_(std::move(trainable)),
      position_(plan.bucket_count()),
      resident_free_at_(plan.bucket_count()) {
  SetOrder(plan.BackwardOrder());
}

absl::Status GradientScheduler::Add(int tensor, const Gradient& gradient) {
  unsettled_ = true;
  if (late_.contains(tensor)) SK_RETURN_IF_ERROR(EndPass());
  if (!in_pass_) SK_RETURN_IF_ERROR(BeginPass());
  SK_ASSIGN_OR_RETURN(Gradient pending, SpillIfBacklogged(tensor, gradient));
  Round& round = rounds_.back();
  if (round.released && !round.expected[tensor]) {
    late_[tensor] = std::move(pending);
    return absl::OkStatus();
  }
  const bool completes = AddToRound(round, tensor, pending);
  batched_elements_ += ElementsOf(tensor);
  const bool is_urgent = completes || held_up_ || (round.released && !round.announced);
  return is_urgent || batched_elements_ >= kBatchedElements ? Pump() : absl::OkStatus();
}

int64_t GradientScheduler::ElementsOf(int tensor) const {
  const Placement& placement = plan_.placement(tensor);
  int64_t elements = 0;
  for (int bucket = placement.first_bucket; bucket < placement.end_bucket; ++bucket) {
    elements += plan_.buckets()[bucket].PieceOf(tensor).count;
  }
  return elements;
}

absl::StatusOr<Gradient> GradientScheduler::SpillIfBacklogged(int tensor,
                                                              const Gradient& gradient) {
  if (!held_up_ || plan_.device() == DeviceKind::kCpu) return gradient;
  const int64_t bytes = ElementsOf(tensor) * SizeOf(gradient.dtype);
  held_bytes_ += bytes;
  if (held_bytes_ <= Plan::kSlots * plan_.slot_bytes()) return gradient;
  return worker_.Spill(gradient, bytes);
}

absl::Status GradientScheduler::BeginPass() {
  // Gradients that an earlier pass left pending go first, or memory would grow with every pass.
  timeout_ = absl::InfiniteDuration();
  SK_RETURN_IF_ERROR(Pump());
  timeout_ = kPeerTimeout;

  passes_ += no_sync_ ? 0 : 1;
  const bool slotted = !merges_passes() && !no_sync_;
  Round& round = OpenRound(!slotted);
  round.released = slotted || (!no_sync_ && passes_ == passes_in_last_step_);
  round.expected = trainable_;
  for (int tensor = 0; tensor < plan_.tensors(); ++tensor) {
    if (!trainable_[tensor]) continue;
    const Placement& placement = plan_.placement(tensor);
    for (int bucket = placement.first_bucket; bucket < placement.end_bucket; ++bucket) {
      ++EntryOf(round, bucket).missing;
    }
  }
  if (learning_ == Learning::kNotBegun) learning_ = Learning::kObserving;
  in_pass_ = true;
  return absl::OkStatus();
}

absl::Status GradientScheduler::EndPass() {
  if (!std::exchange(in_pass_, false)) return absl::OkStatus();
  if (learning_ == Learning::kObserving) learning_ = Learning::kObserved;
  Round& round = rounds_.back();
  round.closed = round.released;
  for (auto& [position, entry] : round.entries) entry.missing = 0;
  if (!late_.empty()) {
    const bool slotted = !merges_passes();
    Round& extra = OpenRound(!slotted);
    for (const auto& [tensor, gradient] : late_) AddToRound(extra, tensor, gradient);
    extra.released = extra.closed = slotted;
    late_.clear();
  }
  return Pump();
}

absl::Status GradientScheduler::CatchUp() {
  SK_RETURN_IF_ERROR(EndPass());
  timeout_ = absl::InfiniteDuration();
  return Pump();
}

absl::Status GradientScheduler::Flush() {
  SK_RETURN_IF_ERROR(EndPass());
  if (!rounds_.empty()) rounds_.back().released = rounds_.back().closed = true;
  return CatchUp();
}

absl::Status GradientScheduler::Settle() {
  SK_RETURN_IF_ERROR(Flush());
  contributions_.Settle();
  unsettled_ = false;
  return absl::OkStatus();
}

void GradientScheduler::Abandon() {
  rounds_.clear();
  late_.clear();
  in_pass_ = false;
}

std::vector<int> GradientScheduler::EndStep() {
  passes_in_last_step_ = std::exchange(passes_, 0);
  if (learning_ != Learning::kObserved) return {};
  learning_ = Learning::kReported;
  // Buckets with an unused tensor complete only when the pass ends.
  const std::set<int> completed(observed_.begin(), observed_.end());
  std::copy_if(order_.begin(), order_.end(), std::back_inserter(observed_),
               [&](int bucket) { return !completed.contains(bucket); });
  return std::move(observed_);
}

void GradientScheduler::SetOrder(std::vector<int> order) {
  order_ = std::move(order);
  for (int position = 0; position < std::ssize(order_); ++position)
    position_[order_[position]] = position;
}

GradientScheduler::Round& GradientScheduler::OpenRound(bool resident) {
  if (rounds_.empty() || rounds_.back().closed) {
    rounds_.push_back({.resident = resident, .expected = std::vector<bool>(plan_.tensors())});
  } else {
    rounds_.back().merged = true;
  }
  return rounds_.back();
}

GradientScheduler::Entry& GradientScheduler::EntryOf(Round& round, int bucket) {
  auto found = round.entries.find(position_[bucket]);
  if (found == round.entries.end()) {
    found =
        round.entries.emplace(position_[bucket], Entry{BucketFill(plan_.buckets()[bucket])}).first;
  }
  return found->second;
}

bool GradientScheduler::AddToRound(Round& round, int tensor, const Gradient& gradient) {
  bool completes = false;
  const bool expected = round.expected[tensor];
  round.expected[tensor] = false;
  round.merged = round.merged || (round.resident && !expected);
  const Placement& placement = plan_.placement(tensor);
  for (int bucket = placement.end_bucket; bucket-- > placement.first_bucket;) {
    Entry& entry = EntryOf(round, bucket);
    entry.fill.Add(tensor, gradient);
    round.unwritten.insert(position_[bucket]);
    if (!expected || --entry.missing > 0) continue;
    completes = true;
    if (learning_ == Learning::kObserving) observed_.push_back(bucket);
  }
  return completes;
}

absl::Status GradientScheduler::Pump() {
  held_up_ = false;
  batched_elements_ = 0;
  while (!rounds_.empty()) {
    Round& round = rounds_.front();
    if (round.released && !round.announced) SK_RETURN_IF_ERROR(Announce(round));
    if (round.closed && round.entries.empty() && round.announced) {
      rounds_.pop_front();
      continue;
    }
    // Issuing comes first, so that nothing waits while a complete bucket could be on its way.
    SK_ASSIGN_OR_RETURN(const bool issued, IssueNext(round));
    if (issued) continue;
    SK_ASSIGN_OR_RETURN(const bool written, WriteNext(round));
    if (!written) break;
  }
  if (!held_up_) held_bytes_ = 0;
  return absl::OkStatus();
}

absl::Status GradientScheduler::Announce(Round& round) {
  const bool blocking = timeout_ == absl::InfiniteDuration();
  if (blocking || !round.postponed) {
    v1::BeginRound announcement;
    for (auto& [position, entry] : round.entries) {
      entry.issue_index = issued_ + announcement.buckets_size();
      announcement.add_buckets(order_[position]);
    }
    announcement.set_merged(round.merged);
    announcement.set_blocking(blocking);
    announcement.set_again(round.postponed);
    SK_ASSIGN_OR_RETURN(round.announced, worker_.BeginRound(announcement));
    round.postponed = !round.announced;
  }
  held_up_ = round.postponed && !round.resident;
  return absl::OkStatus();
}

absl::StatusOr<bool> GradientScheduler::IssueNext(Round& round) {
  if (!round.announced || round.entries.empty()) return false;
  const auto& [position, entry] = *round.entries.begin();
  if (entry.missing > 0 || entry.fill.has_pending()) return false;
  const int bucket = order_[position];
  std::optional<int> slot;
  if (!round.resident) slot = static_cast<int>(entry.issue_index % Plan::kSlots);
  const BucketFill::Target buffer = BufferOf(round, bucket, entry);
  std::vector<int> tensors = entry.fill.Seal(buffer, worker_);
  SK_RETURN_IF_ERROR(worker_.Issue(bucket, slot, tensors));
  contributions_.NoteIssued(bucket, buffer, std::move(tensors));
  round.entries.erase(round.entries.begin());
  ++issued_;
  if (round.resident) resident_free_at_[bucket] = issued_;
  if (!overlap_) SK_RETURN_IF_ERROR(AwaitReduced(issued_).status());
  return true;
}

absl::StatusOr<bool> GradientScheduler::WriteNext(Round& round) {
  if (round.unwritten.empty()) return false;
  const int position = *round.unwritten.begin();
  const int bucket = order_[position];
  Entry& entry = round.entries.at(position);
  // A slot is free once the bucket that last used it has been reduced.
  const uint64_t free_at =
      round.resident ? resident_free_at_[bucket]
                     : std::max<uint64_t>(entry.issue_index + 1, Plan::kSlots) - Plan::kSlots;
  if (free_at > issued_) return false;  // That bucket still lacks a gradient of this pass.
  SK_ASSIGN_OR_RETURN(const bool free, AwaitReduced(free_at));
  if (!free) return false;
  const BucketFill::Target buffer = BufferOf(round, bucket, entry);
  contributions_.NoteReuse(buffer.data);
  entry.fill.Write(buffer, worker_);
  round.unwritten.erase(position);
  return true;
}

absl::StatusOr<bool> GradientScheduler::AwaitReduced(uint64_t count) {
  SK_ASSIGN_OR_RETURN(const bool reduced, worker_.AwaitReduced(count, timeout_));
  if (!reduced) timeout_ = absl::ZeroDuration();  // Do not wait again in this pass.
  held_up_ = held_up_ || !reduced;
  return reduced;
}

BucketFill::Target GradientScheduler::BufferOf(const Round& round, int bucket,
                                               const Entry& entry) const {
  const Bucket& layout = plan_.buckets()[bucket];
  if (round.resident) return {arena_ + layout.resident_offset, DType::kFloat32};
  return {arena_ + plan_.slot_offset(static_cast<int>(entry.issue_index % Plan::kSlots)),
          layout.gradient_dtype};
}

}  // namespace shardkeep
