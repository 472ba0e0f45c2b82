#include "server/coordinator.h"

#include <unistd.h>

#include <algorithm>

#include "common/limits.h"
#include "common/logging.h"
#include "common/status.h"
#include "common/version.h"
#include "server/events.h"

namespace shardkeep {
namespace {

constexpr size_t kRecentEvents = 32;
constexpr int kTicksPerLease = 20;
constexpr int kHeartbeatsPerLease = 10;
constexpr absl::Duration kAbandonmentCheck = absl::Milliseconds(200);

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Open(const std::string& state_path,
                                                               absl::Duration lease) {
  SK_ASSIGN_OR_RETURN(JobStore store, JobStore::Open(state_path));
  SK_ASSIGN_OR_RETURN(std::vector<v1::Job> records, store.LoadAll());
  return std::make_unique<Coordinator>(std::move(store), std::move(records), lease);
}

Coordinator::Coordinator(JobStore store, std::vector<v1::Job> records, absl::Duration lease)
    : lease_(lease), store_(std::move(store)) {
  for (v1::Job& record : records) {
    last_serial_ = std::max(last_serial_, record.serial());
    std::shared_ptr<Entry>& entry = jobs_[record.name()];
    entry = std::make_shared<Entry>(std::move(record), lease_);
  }
  timekeeper_ = std::thread([this] { KeepTime(); });
}

Coordinator::~Coordinator() {
  stopping_.Notify();
  timekeeper_.join();
}

absl::StatusOr<v1::JoinNodeResponse> Coordinator::JoinNode(const v1::JoinNodeRequest& request,
                                                           const Wait& wait) {
  // First, since a job that is over is forgotten when its name is taken again.
  const absl::Status allowed = Run(request.job(), std::nullopt, wait, [&](JobState& state) {
    return state.CheckRun(request.run_id());
  });
  if (!allowed.ok() && !absl::IsNotFound(allowed)) return allowed;
  return Handle(request.job(), request, wait,
                int64_t{request.nodes()} * request.members_per_node());
}

absl::StatusOr<v1::HeartbeatResponse> Coordinator::Heartbeat(const v1::HeartbeatRequest& request,
                                                             const Wait& wait) {
  const Wait for_news{Deadline(std::min(wait.deadline.left(), lease_ / kHeartbeatsPerLease)),
                      wait.abandoned};
  absl::StatusOr<v1::HeartbeatResponse> response;
  bool renewed = false;
  const absl::Status status =
      Run(request.caller().job(), std::nullopt, for_news, [&](JobState& state) {
        // The lease counts from the heartbeat's arrival, and not from the end of its wait.
        response = std::exchange(renewed, true) ? state.News(request) : state.Apply(request);
        const uint64_t seen = request.seen_revision();
        const bool current =
            seen != 0 && seen >= state.latest_news() && seen <= state.record().revision();
        return response.ok() && current ? TimedOut("waiting for news") : response.status();
      });
  return absl::IsDeadlineExceeded(status) || status.ok() ? response : status;
}

absl::StatusOr<v1::PutRendezvousResponse> Coordinator::PutRendezvous(
    const v1::PutRendezvousRequest& request, const Wait& wait) {
  auto response = Handle(request.caller().job(), request, wait);
  const absl::MutexLock lock(&mutex_);
  Announce();  // The rendezvous is not part of the record.
  return response;
}

absl::StatusOr<v1::GetStatusResponse> Coordinator::GetStatus(const v1::GetStatusRequest& request,
                                                             const Scope& scope) {
  v1::GetStatusResponse response;
  response.set_pid(getpid());
  response.set_version(kVersion);
  response.set_lease_ms(absl::ToInt64Milliseconds(lease_));
  const absl::MutexLock lock(&mutex_);
  if (!request.job().empty()) SK_RETURN_IF_ERROR(Find(request.job(), std::nullopt).status());
  for (const std::shared_ptr<Entry>& entry : Entries()) {
    const std::string& name = entry->state.record().name();
    if ((!request.job().empty() && name != request.job()) || !scope.Covers(name)) continue;
    *response.add_jobs() = entry->state.record();
    SK_RETURN_IF_ERROR(Publish(*entry));
    if (request.events())
      response.mutable_events()->Add(entry->events.begin(), entry->events.end());
  }
  std::sort(response.mutable_jobs()->begin(), response.mutable_jobs()->end(),
            [](const v1::Job& a, const v1::Job& b) { return a.serial() < b.serial(); });
  return response;
}

absl::Status Coordinator::Run(const std::string& job, std::optional<int64_t> world_size,
                              const Wait& wait,
                              const std::function<absl::Status(JobState&)>& event) {
  const absl::MutexLock lock(&mutex_);
  while (true) {
    SK_ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Find(job, world_size));
    absl::Status status = event(entry->state);
    // A job that no member has joined yet leaves no trace.
    if (entry->state.record().revision() == 0) jobs_.erase(job);
    const bool waits = absl::IsDeadlineExceeded(status) && !wait.deadline.passed();
    const uint64_t heard = announcements_;
    // A call that goes on waiting tells of nothing, and so has only news to store.
    if (!waits || entry->announced != entry->state.latest_news()) {
      SK_RETURN_IF_ERROR(Publish(*entry));
    }
    if (!waits) return status;
    if (!AwaitNews(heard, wait)) return absl::CancelledError("the caller has gone");
  }
}

bool Coordinator::AwaitNews(uint64_t heard, const Wait& wait) {
  while (announcements_ == heard && !wait.deadline.passed() && !wait.abandoned()) {
    news_.WaitWithTimeout(&mutex_, std::min(wait.deadline.left(), kAbandonmentCheck));
  }
  return !wait.abandoned();
}

absl::StatusOr<std::shared_ptr<Coordinator::Entry>> Coordinator::Find(
    const std::string& job, std::optional<int64_t> world_size) {
  SK_RETURN_IF_ERROR(CheckName("a job's name", job));
  auto found = jobs_.find(job);
  for (; found != jobs_.end(); found = jobs_.find(job)) {
    const std::shared_ptr<Entry> entry = found->second;
    if (!world_size || !entry->state.over()) return entry;
    if (entry->is_stored()) break;
    SK_RETURN_IF_ERROR(Publish(*entry));  // Later, that would overwrite its successor.
  }
  if (!world_size) {
    return absl::NotFoundError(absl::StrCat("the coordinator has no job \"", job,
                                            "\". `shardkeep status` lists those that it has."));
  }
  SK_ASSIGN_OR_RETURN(v1::Job record, JobState::NewRecord(job, *world_size));
  if (found == jobs_.end()) SK_RETURN_IF_ERROR(MakeRoom());
  record.set_serial(++last_serial_);
  return jobs_[job] = std::make_shared<Entry>(std::move(record), lease_);
}

absl::Status Coordinator::MakeRoom() {
  if (jobs_.size() < kMaxJobs) return absl::OkStatus();
  const v1::Job* oldest = nullptr;
  for (const auto& [name, entry] : jobs_) {
    const v1::Job& record = entry->state.record();
    if (entry->state.over() && entry->is_stored() &&
        (oldest == nullptr || record.serial() < oldest->serial())) {
      oldest = &record;
    }
  }
  if (oldest == nullptr) {
    return Exhausted("a coordinator runs at most ", kMaxJobs,
                     " jobs. Wait for one to end, or start another coordinator.");
  }
  const std::string name = oldest->name();
  const absl::MutexLock lock(&store_mutex_);
  SK_RETURN_IF_ERROR(store_.Erase(name));
  jobs_.erase(name);
  return absl::OkStatus();
}

absl::Status Coordinator::Publish(Entry& entry) {
  const uint64_t wanted = entry.state.record().revision();
  while (entry.storing && entry.stored.revision() < wanted) saved_.Wait(&mutex_);
  if (entry.stored.revision() >= wanted) return absl::OkStatus();

  v1::Job record = entry.state.record();
  const uint64_t news = entry.state.latest_news();
  entry.storing = true;
  mutex_.Unlock();
  const absl::Status saved = Save(record);
  mutex_.Lock();
  entry.storing = false;
  saved_.SignalAll();
  // After a failure every call about the job comes here again, so none tells of what is not stored.
  SK_RETURN_IF_ERROR(saved);
  for (std::string& text : EventsBetween(entry.stored, record)) {
    LogLine(Severity::kInfo, text, record.name());
    v1::Event& event = entry.events.emplace_back();
    event.set_job(record.name());
    event.set_unix_ms(absl::ToUnixMillis(absl::Now()));
    event.set_text(std::move(text));
    if (entry.events.size() > kRecentEvents) entry.events.pop_front();
  }
  entry.stored = std::move(record);
  if (std::exchange(entry.announced, news) != news) Announce();
  return absl::OkStatus();
}

absl::Status Coordinator::Save(const v1::Job& record) {
  const absl::MutexLock lock(&store_mutex_);
  return store_.Save(record);
}

void Coordinator::Announce() {
  ++announcements_;
  news_.SignalAll();
}

std::vector<std::shared_ptr<Coordinator::Entry>> Coordinator::Entries() const {
  std::vector<std::shared_ptr<Entry>> entries;
  entries.reserve(jobs_.size());
  for (const auto& [name, entry] : jobs_) entries.push_back(entry);
  return entries;
}

void Coordinator::KeepTime() {
  // Time is counted in ticks. While this process is suspended it hears no heartbeats, and that
  // must not cost anyone a lease.
  const absl::Duration tick = lease_ / kTicksPerLease;
  while (!stopping_.WaitForNotificationWithTimeout(tick)) {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [name, entry] : jobs_) entry->state.Advance(tick);
    for (const std::shared_ptr<Entry>& entry : Entries()) {
      if (const absl::Status status = Publish(*entry); !status.ok()) LogError(status.message());
    }
  }
}

}  // namespace shardkeep
