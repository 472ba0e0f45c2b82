#include "server/coordinator.h"

#include <algorithm>

namespace shardkeep {
namespace {

constexpr int kTicksPerLease = 20;
constexpr int kHeartbeatsPerLease = 10;

// Most changes to a job do not concern a given member, whose heartbeat then goes on waiting.
bool SaysTheSame(v1::HeartbeatResponse earlier, const v1::HeartbeatResponse& later) {
  earlier.set_revision(later.revision());
  return earlier.SerializeAsString() == later.SerializeAsString();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Open(const std::string& state_path,
                                                               absl::Duration lease) {
  SK_ASSIGN_OR_RETURN(JobStore store, JobStore::Open(state_path));
  SK_ASSIGN_OR_RETURN(std::vector<v1::Job> records, store.LoadAll());
  return std::make_unique<Coordinator>(std::move(store), std::move(records), lease);
}

Coordinator::Coordinator(JobStore store, std::vector<v1::Job> records, absl::Duration lease)
    : lease_(lease),
      jobs_(std::move(store), std::move(records), lease),
      thread_([this] { Serve(); }) {}

void Coordinator::Stop() {
  arrivals_.Close(Unavailable("the coordinator is stopping."));
  if (thread_.joinable()) thread_.join();
}

void Coordinator::Handle(const std::string& job, const v1::JoinNodeRequest& request,
                         v1::JoinNodeResponse& response, Caller caller) {
  const auto attempt = [&] {
    // This comes first, because Apply replaces a job that is over by a new one.
    const int64_t size = int64_t{request.nodes()} * request.members_per_node();
    if (const auto known = jobs_.Find(job); known.ok()) {
      if ((*known)->MayReplaceSilent(request)) (*known)->GiveUpOnSilent();
      SK_RETURN_IF_ERROR((*known)->CheckRun(request));
      if ((*known)->IsRetriedBy(request)) {
        SK_ASSIGN_OR_RETURN(JobState* const next, jobs_.Find(job, size));
        next->ContinueRun(request.run_id());
      }
    }
    return Apply(job, request, response, size);
  };
  Submit({job, attempt, std::move(caller)});
}

void Coordinator::Handle(const std::string& job, const v1::RegisterRequest& request,
                         v1::RegisterResponse& response, Caller caller) {
  const auto attempt = [&] {
    if (const auto known = jobs_.Find(job); known.ok() && (*known)->MayReplaceSilent(request)) {
      (*known)->GiveUpOnSilent();
    }
    return Apply(job, request, response, request.world_size());
  };
  Submit({job, attempt, std::move(caller)});
}

void Coordinator::Handle(const std::string& job, const v1::HeartbeatRequest& request,
                         v1::HeartbeatResponse& response, Caller caller) {
  caller.deadline = Deadline(std::min(caller.deadline.left(), lease_ / kHeartbeatsPerLease));
  auto attempt = [&, renewed = false]() mutable -> absl::Status {
    SK_ASSIGN_OR_RETURN(JobState* const state, jobs_.Find(job));
    // The lease counts from the heartbeat's arrival, and not from the end of its wait.
    const bool waited = std::exchange(renewed, true);
    SK_ASSIGN_OR_RETURN(v1::HeartbeatResponse view,
                        waited ? state->ViewFor(request) : state->Apply(request));
    const uint64_t seen = request.seen_revision();
    const bool current =
        waited ? SaysTheSame(std::move(response), view) && !state->IsOutdated(request)
               : seen != 0 && seen >= state->wake_revision() && seen <= state->record().revision();
    response = std::move(view);
    return current ? TimedOut("waiting for a change") : absl::OkStatus();
  };
  caller.finish = [finish = std::move(caller.finish)](const absl::Status& status) {
    finish(absl::IsDeadlineExceeded(status) ? absl::OkStatus() : status);
  };
  Submit({job, attempt, std::move(caller)});
}

void Coordinator::Handle(const std::string& job, const v1::PutRendezvousRequest& request,
                         v1::PutRendezvousResponse& response, Caller caller) {
  const auto attempt = [&] {
    SK_RETURN_IF_ERROR(Apply(job, request, response));
    published_.insert(request.key());  // The rendezvous is not part of the record.
    return absl::OkStatus();
  };
  Submit({job, attempt, std::move(caller)});
}

void Coordinator::Handle(const std::string& job, const v1::GetRendezvousRequest& request,
                         v1::GetRendezvousResponse& response, Caller caller) {
  const auto attempt = [&] { return Apply(job, request, response); };
  Submit({job, attempt, std::move(caller), request.key()});
}

void Coordinator::GetStatus(const v1::GetStatusRequest& request, const Scope& scope,
                            v1::GetStatusResponse& response, Caller caller) {
  const auto attempt = [&, scope]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(response, jobs_.Status(request, scope));
    return absl::OkStatus();
  };
  Submit({request.job(), attempt, std::move(caller)});
}

void Coordinator::Submit(Call call) {
  const auto finish = call.caller.finish;
  if (!arrivals_.Push(std::move(call))) finish(arrivals_.closed());
}

void Coordinator::Serve() {
  // Time is counted in ticks. While this process is suspended it hears no heartbeats, and that
  // must not cost anyone a lease.
  Deadline tick(lease_ / kTicksPerLease);
  while (true) {
    auto calls = arrivals_.PopAll(std::min(tick.left(), UntilFirstDeadline()));
    if (!calls.ok()) break;
    for (Call& call : *calls) Attempt(std::move(call));
    if (tick.passed()) {
      jobs_.Advance(tick.length());
      tick = Deadline(tick.length());
    }
    AnswerAndRetry();
  }
  for (const auto& [end, call] : waiting_) call.caller.finish(arrivals_.closed());
}

absl::Duration Coordinator::UntilFirstDeadline() const {
  if (waiting_.empty()) return absl::InfiniteDuration();
  return absl::Nanoseconds(waiting_.begin()->first - NowNs());
}

void Coordinator::Attempt(Call call) {
  // Under load, work for callers that have given up would make yet more of them give up.
  if (call.caller.has_gone())
    return call.caller.finish(absl::CancelledError("the caller has gone"));
  absl::Status status = call.attempt();
  jobs_.ForgetIfUntouched(call.job);
  if (absl::IsDeadlineExceeded(status) && !call.caller.deadline.passed()) {
    const int64_t end = NowNs() + absl::ToInt64Nanoseconds(call.caller.deadline.left());
    waiting_.emplace(end, std::move(call));
  } else if (jobs_.IsStored(call.job)) {
    call.caller.finish(status);
  } else {
    unstored_.push_back({std::move(call), std::move(status)});
  }
}

void Coordinator::AnswerAndRetry() {
  while (true) {
    for (const auto& [call, status] : std::exchange(unstored_, {})) {
      const absl::Status stored = jobs_.Store(call.job);
      call.caller.finish(stored.ok() ? status : stored);
    }
    const std::set<std::string> changed = jobs_.TakeChanged();
    const std::set<std::string> published = std::exchange(published_, {});
    const bool quiet = changed.empty() && published.empty();
    const int64_t now = NowNs();
    std::vector<Call> due;
    for (auto it = waiting_.begin(); it != waiting_.end() && (it->first <= now || !quiet);) {
      const auto each = it++;
      const auto& [end, call] = *each;
      if (end > now && !changed.contains(call.job) && !published.contains(call.key)) continue;
      due.push_back(std::move(waiting_.extract(each).mapped()));
    }
    if (due.empty()) return;
    for (Call& call : due) Attempt(std::move(call));
  }
}

}  // namespace shardkeep
