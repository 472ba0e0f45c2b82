#include "worker/step/gpu_sequencer.h"

namespace shardkeep {
namespace {

// A trainer that has postponed its reductions has gone on, and may block its worker's launches. A
// member that expects to follow the schedule has not waited for its trainer's stream, and will sync
// again.
bool CanGather(SyncHeader& totals) {
  return totals.gathering() != 0 && totals.postponing() == 0 && totals.on_schedule() == 0;
}

}  // namespace

GpuSequencer::GpuSequencer(DataPlane& plane, ExitBarrier& exit_barrier,
                           const TrainerEndpoint& trainer, Timeline& timeline, absl::Duration lease,
                           absl::Duration job_timeout)
    : Sequencer(plane, exit_barrier, trainer),
      plan_(plane.plan()),
      timeline_(timeline),
      lease_(lease),
      job_timeout_(job_timeout) {}

// Timing out is costly, and a peer is far more often late than stuck, unless ranks are uneven.
absl::Duration GpuSequencer::peer_timeout() const {
  return even_steps_needed_ > 0 ? lease_ / 5 : 3 * lease_;
}

absl::Status GpuSequencer::Fetch(const v1::TrainerMessage& request) {
  const v1::Fetch& fetch = request.fetch();
  if (!fetch.checked()) gathers_.Note(fetch.bucket());
  if (following_ && !fetch.checked()) return FollowSchedule(request);

  std::optional<SyncHeader> totals;
  if (!following_) {
    SK_ASSIGN_OR_RETURN(totals, SyncForFetch(fetch));
  }
  if (!totals) {
    FetchAlone(request);
    return absl::OkStatus();
  }
  following_ = totals->on_schedule() != 0;
  return following_ ? FollowSchedule(request) : GatherWanted(*totals, &fetch);
}

absl::StatusOr<std::optional<SyncHeader>> GpuSequencer::SyncForFetch(const v1::Fetch& fetch) {
  // One rank alone may evaluate or save, also when its peers have gone. So after a failure it waits
  // ever more rarely, which still lets ranks that were only late find each other again.
  unsigned& given_up = given_up_[fetch.checked() ? 1 : 0];
  absl::Duration length = lease_ / 10;
  if (given_up == 0 && !fetch.checked()) length = peer_timeout();
  if (given_up != 0 && !std::has_single_bit(given_up)) length = absl::ZeroDuration();

  SyncHeader own(plan_);
  own.gathering() = own.wanting(fetch.bucket()) = 1;
  own.checking() = fetch.checked() ? 1 : 0;
  own.on_schedule() =
      steady_ && !in_round_ && !fetch.checked() && gathers_.IsNext(fetch.bucket()) ? 1 : 0;
  for (bool awaited = false;; own.on_schedule() = 0) {
    // The members may be at different places in their programs, so the gather must need nothing
    // more of this trainer's stream.
    if (own.on_schedule() == 0 && !std::exchange(awaited, true)) {
      SK_RETURN_IF_ERROR(trainer_.AwaitFence(Plan::FetchFence(fetch.slot())));
    }
    std::optional<SyncHeader> totals = Sum(own, Deadline(length)).value_or(std::nullopt);
    if (!totals || totals->postponing() != 0) break;
    if (CanGather(*totals) || totals->on_schedule() == plan_.trainers()) return totals;
  }
  ++given_up;
  return std::nullopt;
}

absl::Status GpuSequencer::GatherWanted(SyncHeader& totals, const v1::Fetch* fetch,
                                        bool refreshes) {
  given_up_ = {};
  if (totals.gathering() > totals.checking()) steady_ = false;
  for (int bucket = 0; bucket < plan_.bucket_count(); ++bucket) {
    const bool whole = totals.refreshing() != 0 && plane_.store().IsExposed(bucket);
    if (!whole && totals.wanting(bucket) == 0) continue;
    const bool fetched = fetch != nullptr && fetch->bucket() == bucket;
    if (fetched && !fetch->checked()) {
      SK_RETURN_IF_ERROR(GatherForTrainer(*fetch, /*queued=*/false));
    } else if (fetched || (whole && refreshes)) {
      const auto target = fetched ? plane_.store().FetchSlot(fetch->slot(), bucket)
                                  : plane_.store().BucketWeights(bucket);
      plane_.gatherer().Gather(bucket, target.data(), trainer_.SendOnSuccess(std::nullopt));
    } else {
      SK_RETURN_IF_ERROR(JoinGathers({&bucket, 1}));
    }
  }
  if (totals.checking() == 0) return absl::OkStatus();

  // The neighbour of a member that has failed may get garbage, and no error.
  SK_RETURN_IF_ERROR(plane_.gatherer().Drain());
  plane_.DropSpareBucket();
  SK_RETURN_IF_ERROR(plane_.sync_barrier().Await({}).status());
  if (fetch != nullptr && fetch->checked()) {
    v1::WorkerMessage message;
    message.mutable_fetched()->set_slot(fetch->slot());
    trainer_.Send(std::move(message));
  }
  return absl::OkStatus();
}

absl::Status GpuSequencer::BeginSync() {
  return std::exchange(syncing_, true) ? absl::OkStatus() : exit_barrier_.Begin();
}

absl::StatusOr<std::optional<SyncHeader>> GpuSequencer::Sync(SyncHeader own, bool blocking) {
  if (std::exchange(following_, false)) SK_RETURN_IF_ERROR(JoinGathers(gathers_.TakeRest()));
  if (own.with_gradients() == 0) {
    plane_.reducer().Measure(own);
    SK_RETURN_IF_ERROR(plane_.Poll());
  }
  SK_ASSIGN_OR_RETURN(
      std::optional<SyncHeader> totals,
      SumWhenAllAreReady(own, blocking ? std::nullopt : std::optional(Deadline(peer_timeout()))));
  if (!totals || totals->with_gradients() == 0) return totals;
  joined_empty_ = joined_empty_ || own.with_gradients() == 0;
  if (!gathers_.Tick().empty() || totals->with_gradients() != plan_.trainers()) steady_ = false;
  in_round_ = true;
  following_ = steady_ && gathers_.goes_on();
  return totals;
}

absl::Status GpuSequencer::BeforeReduction() {
  const std::vector<int> due = gathers_.Tick();
  if (following_) return JoinGathers(due);
  if (plan_.fetch_slots() == 0) return absl::OkStatus();
  return SumWhenAllAreReady(SyncHeader(plan_), std::nullopt).status();
}

void GpuSequencer::EndSync() {
  Sequencer::EndSync();
  following_ = in_round_ = false;
  given_up_ = {};
}

absl::Status GpuSequencer::StandBy(bool postponing) {
  SyncHeader own(plan_);
  own.standing_by() = 1;
  own.postponing() = postponing ? 1 : 0;
  // If a peer is gone, the coordinator will say so.
  auto totals = Sum(std::move(own), Deadline(absl::Milliseconds(20))).value_or(std::nullopt);
  return totals && CanGather(*totals) ? GatherWanted(*totals) : absl::OkStatus();
}

absl::StatusOr<bool> GpuSequencer::RefreshWeights() {
  if (following_) return false;
  SyncHeader own(plan_);
  own.gathering() = own.checking() = own.refreshing() = 1;
  const Deadline deadline(lease_);
  std::optional<SyncHeader> totals;
  do {
    SK_ASSIGN_OR_RETURN(totals, Sum(own, deadline));
  } while (totals && totals->on_schedule() != 0);
  if (!totals || !CanGather(*totals)) return false;
  SK_RETURN_IF_ERROR(GatherWanted(*totals, nullptr, /*refreshes=*/true));
  return true;
}

absl::StatusOr<std::optional<SyncHeader>> GpuSequencer::SumWhenAllAreReady(
    const SyncHeader& own, const std::optional<Deadline>& deadline) {
  for (const Deadline longest(job_timeout_); !longest.passed();) {
    SK_ASSIGN_OR_RETURN(std::optional<SyncHeader> totals, Sum(own, deadline));
    if (!totals) return totals;
    if (totals->gathering() == 0 && totals->standing_by() == 0) return totals;
    if (CanGather(*totals)) SK_RETURN_IF_ERROR(GatherWanted(*totals));
    // A trainer that has postponed these reductions may be waiting for this one by now.
    if (deadline && (deadline->passed() || totals->postponing() != 0)) return std::nullopt;
  }
  return Aborted(
      "some rank's trainer has not come to this step within ", absl::FormatDuration(job_timeout_),
      ". `shardkeep status` shows each rank's progress. If one may take that long, raise "
      "--timeout.");
}

absl::StatusOr<std::optional<SyncHeader>> GpuSequencer::Sum(
    SyncHeader own, const std::optional<Deadline>& deadline) {
  // Most sync rounds use only the first few entries, so trailing zeros are not sent.
  BarrierTree::Sums entries(own.entries().begin(), own.entries().end());
  while (!entries.empty() && entries.back() == 0) entries.pop_back();
  BarrierTree& barrier = plane_.sync_barrier();
  const int64_t start_ns = NowNs();
  std::optional<BarrierTree::Sums> sums;
  if (deadline) {
    SK_ASSIGN_OR_RETURN(sums, barrier.Join(entries, deadline->left()));
  } else {
    SK_ASSIGN_OR_RETURN(sums, barrier.Await(entries));
  }
  if (const int64_t end_ns = NowNs(); own.standing_by() == 0) {
    timeline_.AddSpan(own.gathering() != 0 ? kGather : kReduce,
                      {start_ns, end_ns, end_ns - start_ns}, 0);
  }
  if (!sums) return std::nullopt;
  sums->resize(own.entries().size());
  std::ranges::copy(*sums, own.entries().begin());
  return own;
}

void GpuSequencer::Review(SyncHeader& own) const {
  own.off_schedule() = gathers_.was_followed() ? 0 : 1;
  own.uneven() = joined_empty_ ? 1 : 0;
  own.daemons() = trainer_.embedded() ? 0 : 1;
}

void GpuSequencer::BeginStep(const GatherSchedule::Gathers& agreed, SyncHeader& totals) {
  constexpr int kEvenStepsAfterUneven = 100;
  Sequencer::BeginStep(agreed, totals);
  bool even = totals.uneven() == 0;
  for (int tensor = 0; tensor < plan_.tensors(); ++tensor) {
    even = even && (totals.users(tensor) == 0 || totals.users(tensor) == plan_.trainers());
  }
  even_steps_needed_ = even ? std::max(even_steps_needed_ - 1, 0) : kEvenStepsAfterUneven;
  steady_ = totals.off_schedule() == 0;
  embedded_ = totals.daemons() == 0;
  joined_empty_ = false;
}

}  // namespace shardkeep
