#include "client/cli/stopping.h"

#include <future>

#include "client/cli/say.h"

namespace shardkeep {

WorkerAnswers StopWorkers(const Launching& launching, const std::deque<LocalMember>& members,
                          v1::StopRequest::Target target, const std::string& reason) {
  std::vector<const LocalMember*> busy;
  busy.reserve(members.size());
  for (const LocalMember& member : members) busy.push_back(&member);
  WorkerAnswers answers;
  // The workers' own waits have deadlines. Those that are frozen are given up on after a lease,
  // which is counted in calls, since this process may be suspended along with them.
  const absl::Duration lease = absl::Seconds(launching.options.lease);
  absl::Duration silence;
  while (!busy.empty() && silence <= lease && !launching.supervisor.forced()) {
    silence += LocalMember::kStopCallTimeout;
    std::vector<std::future<absl::StatusOr<v1::StopResponse>>> calls;
    calls.reserve(busy.size());
    for (const LocalMember* member : busy) {
      calls.push_back(std::async(std::launch::async, &LocalMember::Stop, member, target, reason));
    }
    auto call = calls.begin();
    std::erase_if(busy, [&](const LocalMember*) {
      const absl::StatusOr<v1::StopResponse> response = (call++)->get();
      if (!response.ok()) return !absl::IsDeadlineExceeded(response.status());
      silence = absl::ZeroDuration();
      if (response->has_outcome()) answers.outcome = response->outcome();
      return response->phase() == v1::StopResponse::PHASE_ENDED;
    });
    launching.supervisor.Wait(absl::ZeroDuration());
  }
  answers.ended = busy.empty();
  return answers;
}

WorkerAnswers AskWorkers(const std::deque<LocalMember>& members) {
  WorkerAnswers answers;
  for (const LocalMember& member : members) {
    const auto response = member.Stop(v1::StopRequest::TARGET_NONE, "");
    if (!response.ok()) continue;
    if (response->has_outcome()) answers.outcome = response->outcome();
    if (response->phase() == v1::StopResponse::PHASE_ENDED) continue;
    answers.ended = false;
    if (response->phase() == v1::StopResponse::PHASE_STOPPED) answers.owed_save = "a peer stops.";
    if (!response->final_stop_reason().empty()) answers.owed_save = response->final_stop_reason();
  }
  return answers;
}

bool SayOutcome(const v1::StopOutcome& outcome) {
  Say(outcome.summary() + outcome.advice());
  return outcome.saved();
}

bool SayWhatIsLeft(const v1::Job& job, v1::StopRequest::Target target, WorkerAnswers answers) {
  const v1::JobFailure& failure = job.job_failure();
  std::optional<v1::StopOutcome>& outcome = answers.outcome;
  if (!outcome && failure.has_outcome()) outcome = failure.outcome();
  // The coordinator may have given up on a worker that its peers have still reached.
  const bool given_up = failure.has_error() && !failure.has_outcome() && !failure.falls_back();
  if (given_up) {
    Say(failure.error().message());
    return outcome && outcome->saved() && SayOutcome(*outcome);
  }
  if (outcome) return SayOutcome(*outcome);
  const bool stops =
      target == v1::StopRequest::TARGET_JOB || job.keeping().phase() == v1::Keeping::PHASE_STOPPING;
  if (!job.has_keeping() || (answers.ended && !stops)) return true;
  Say(absl::StrCat("no worker has reported a save, as they have ended or do not answer. Any ",
                   "checkpoint of the job is in ", job.keeping().policy().rescue_directory(), "."));
  return false;
}

}  // namespace shardkeep
