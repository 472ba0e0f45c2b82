// The methods of Recovery by which a model ceases to be kept.
#include <algorithm>

#include "common/base/defaults.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"
#include "server/recovery.h"

namespace shardkeep {
namespace {

constexpr absl::string_view kFallsBack = " The job falls back to its newest checkpoint.";
constexpr absl::string_view kStartsAgain =
    " Once all its members are back, it starts again from its newest checkpoint.";

}  // namespace

absl::Duration Recovery::timeout() const {
  const int64_t milliseconds = keeping().policy().timeout_ms();
  return milliseconds > 0 ? absl::Milliseconds(milliseconds)
                          : absl::Seconds(kDefaultTimeoutSeconds);
}

bool Recovery::AllEndTogether() const {
  const v1::RecoveryPolicy& policy = keeping().policy();
  return policy.unsupervised() || (policy.joint() && policy.embedded());
}

void Recovery::Stop(const std::string& reason, v1::Keeping::AfterStop after) {
  if (stopping()) return;
  keeping().set_phase(v1::Keeping::PHASE_STOPPING);
  keeping().set_stop_reason(reason.empty() ? "the job was told to stop." : reason);
  keeping().set_after_stop(after);
  revisions_.Touch();
}

void Recovery::OnStop(int rank, const v1::ReportRequest::Stop& stop) {
  if (!job_.has_keeping() || keeping().model_id() != stop.model_id()) return;
  if (!stopping() && !IsHolder(rank)) return;
  Stop(stop.reason());
  if (stop.has_outcome()) OnStopped(stop.outcome());
}

bool Recovery::OnLeave(int rank, const v1::ReportRequest::Leave& leave) {
  if (!job_.has_keeping() || leave.generation() == 0 || !IsHolder(rank)) return true;
  if (keeping().final_stop_reason().empty()) {
    keeping().set_final_stop_reason(leave.final_stop_reason());
  }
  const auto has_left = [&](int other) { return other == rank || HasDeparted(other); };
  if (!keeping().final_stop_reason().empty() && std::ranges::all_of(RosterOf(job_), has_left)) {
    Stop(std::string(keeping().final_stop_reason()));
  }
  return !stopping();
}

void Recovery::OnStopped(const v1::StopOutcome& outcome) {
  const v1::Keeping::AfterStop after = keeping().after_stop();
  const bool restarts = after == v1::Keeping::AFTER_STOP_FALL_BACK;
  const bool falls_back = restarts && CanFallBack();
  const bool crash_loop = restarts && job_.job_failure().fallbacks() > 0 && !falls_back;
  FailJob(Aborted(outcome.summary(), falls_back ? kStartsAgain : outcome.advice()), falls_back);
  *job_.mutable_job_failure()->mutable_outcome() = outcome;
  job_.mutable_job_failure()->set_gave_up(after == v1::Keeping::AFTER_STOP_GIVE_UP || crash_loop);
}

void Recovery::OnStateLost(int place, const std::string& cause) {
  const v1::Layout& layout = keeping().layout();
  const int rank = layout.holders(place).rank();
  const std::string reason =
      absl::StrCat(cause, " Rank ", rank, "'s shards are lost, ",
                   TwinOf(layout, place)        ? "and their twin too."
                   : layout.holders_size() == 1 ? "as a job of one member has no twins."
                                                : "as they had no twin. --replicas 1 gives one.");
  if (!keeping().policy().checkpoints()) {
    return FailJob(Aborted(reason, " There is no checkpoint_dir to fall back to."));
  }
  // Once a rank has finished, the others are past their last step, and may not need its shards.
  if (CanFallBack() && !job_.members(rank).finished()) {
    return FailJob(Aborted(reason, kFallsBack), /*falls_back=*/true);
  }
  FailJob(Aborted(reason, " Mend the cause, and start the job again from its checkpoint."));
}

bool Recovery::CanFallBack() const {
  const auto supervised = [&](int rank) { return job_.members(rank).launcher() != 0; };
  return keeping().policy().checkpoints() && keeping().obstacle().empty() &&
         std::ranges::all_of(RanksOf(keeping().layout()), supervised) &&
         job_.job_failure().fallbacks() < keeping().policy().max_restarts();
}

bool Recovery::FallBackAgain(const std::string& reason) {
  v1::JobFailure& failure = *job_.mutable_job_failure();
  const bool again = failure.fallbacks() < failure.max_fallbacks();
  *failure.mutable_error() = ToProto(Aborted(
      reason, ".",
      again ? kFallsBack : " Mend the cause, and start the job again from its checkpoint."));
  failure.set_falls_back(again);
  failure.set_gave_up(!again);
  failure.set_fallbacks(failure.fallbacks() + 1);
  if (again) job_.set_restart_epoch(job_.restart_epoch() + 1);
  revisions_.Touch();
  return again;
}

void Recovery::CheckModel() {
  if (!job_.has_keeping()) return;
  const v1::Model* model = negotiations_.FindInDefaultGroup(keeping().model_id());
  if (model == nullptr) return StopKeeping();
  if (model->has_error()) FailJob(FromProto(model->error()));
}

void Recovery::FailJob(const absl::Status& status, bool falls_back) {
  v1::JobFailure& failure = *job_.mutable_job_failure();
  failure.set_model_id(keeping().model_id());
  *failure.mutable_error() = ToProto(status);
  failure.set_falls_back(falls_back);
  failure.set_fallbacks(failure.fallbacks() + 1);
  failure.set_max_fallbacks(keeping().policy().max_restarts());
  if (falls_back) job_.set_restart_epoch(job_.restart_epoch() + 1);
  const bool has_other_models = !keeping().obstacle().empty();
  StopKeeping();
  for (const v1::Member& member : job_.members()) {
    if (has_other_models && !HasWorker(member)) negotiations_.OnWorkerEnded(member.rank());
  }
}

void Recovery::StopKeeping() {
  negotiations_.Retire(keeping().model_id(), roster_.Close());
  job_.clear_keeping();
  reports_.clear();
  ready_.clear();
  revisions_.Touch();
}

}  // namespace shardkeep
