#include "server/job_table.h"

#include <unistd.h>

#include <algorithm>

#include "common/base/limits.h"
#include "common/base/logging.h"
#include "common/sharding/wire.h"
#include "common/status.h"
#include "common/version.h"
#include "server/events.h"

namespace shardkeep {
namespace {

constexpr size_t kRecentEvents = 32;

}  // namespace

JobTable::JobTable(JobStore store, std::vector<v1::Job> records, absl::Duration lease)
    : lease_(lease), store_(std::move(store)) {
  for (v1::Job& record : records) {
    last_serial_ = std::max(last_serial_, record.serial());
    std::unique_ptr<Entry>& entry = jobs_[record.name()];
    entry = std::make_unique<Entry>(std::move(record), lease_);
  }
}

absl::StatusOr<JobState*> JobTable::Find(const std::string& job,
                                         std::optional<int64_t> world_size) {
  SK_RETURN_IF_ERROR(CheckName("a job's name", job));
  const auto found = jobs_.find(job);
  if (found != jobs_.end() && !(world_size && found->second->state.over())) {
    return &found->second->state;
  }
  if (!world_size) {
    return absl::NotFoundError(absl::StrCat("the coordinator has no job \"", job,
                                            "\". `shardkeep status` lists those that it has."));
  }
  SK_ASSIGN_OR_RETURN(v1::Job record, JobState::NewRecord(job, *world_size));
  // Answers about the job that is over may still be waiting for the disk.
  SK_RETURN_IF_ERROR(found == jobs_.end() ? MakeRoom() : Store(*found->second));
  // The clock keeps it apart from the serials of a database that has been lost.
  last_serial_ = std::max<uint64_t>(last_serial_ + 1, absl::ToUnixMicros(absl::Now()));
  record.set_serial(last_serial_);
  return &(jobs_[job] = std::make_unique<Entry>(std::move(record), lease_))->state;
}

void JobTable::ForgetIfUntouched(const std::string& job) {
  const auto found = jobs_.find(job);
  if (found != jobs_.end() && found->second->state.record().revision() == 0) jobs_.erase(found);
}

absl::StatusOr<v1::GetStatusResponse> JobTable::Status(const v1::GetStatusRequest& request,
                                                       const Scope& scope) {
  v1::GetStatusResponse response;
  response.set_pid(getpid());
  response.set_version(kVersion);
  response.set_lease_ms(absl::ToInt64Milliseconds(lease_));
  if (!request.job().empty()) SK_RETURN_IF_ERROR(Find(request.job()).status());
  for (const auto& [name, entry] : jobs_) {
    if ((!request.job().empty() && name != request.job()) || !scope.Covers(name)) continue;
    SK_RETURN_IF_ERROR(Store(*entry));
    *response.add_jobs() = entry->state.Describe();
    if (request.events()) {
      response.mutable_events()->Add(entry->events.begin(), entry->events.end());
    }
  }
  std::sort(response.mutable_jobs()->begin(), response.mutable_jobs()->end(),
            [](const v1::Job& a, const v1::Job& b) { return a.serial() < b.serial(); });
  return response;
}

void JobTable::Advance(absl::Duration elapsed) {
  for (const auto& [name, entry] : jobs_) {
    entry->state.Advance(elapsed);
    if (const absl::Status status = Store(*entry); !status.ok()) LogError(status.message());
  }
}

bool JobTable::IsStored(const std::string& job) const {
  const auto found = jobs_.find(job);
  return found == jobs_.end() || found->second->is_stored();
}

absl::Status JobTable::Store(const std::string& job) {
  return IsStored(job) ? absl::OkStatus() : Store(*jobs_.at(job));
}

std::set<std::string> JobTable::TakeChanged() {
  std::set<std::string> names;
  for (const auto& [name, entry] : jobs_) {
    if (entry->announced == entry->state.wake_revision() || !Store(*entry).ok()) continue;
    entry->announced = entry->state.wake_revision();
    names.insert(name);
  }
  return names;
}

absl::Status JobTable::Store(Entry& entry) {
  if (entry.is_stored()) return absl::OkStatus();
  const v1::Job& record = entry.state.record();
  // After a failure every call about the job comes here again, so none reports unstored state.
  SK_RETURN_IF_ERROR(store_.Save(record));
  for (std::string& text : EventsBetween(entry.stored, record)) {
    LogLine(Severity::kInfo, text, record.name());
    v1::Event& event = entry.events.emplace_back();
    event.set_job(record.name());
    event.set_unix_ms(absl::ToUnixMillis(absl::Now()));
    event.set_text(std::move(text));
    if (entry.events.size() > kRecentEvents) entry.events.pop_front();
  }
  entry.stored = record;
  return absl::OkStatus();
}

absl::Status JobTable::MakeRoom() {
  if (jobs_.size() < kMaxJobs) return absl::OkStatus();
  const v1::Job* oldest = nullptr;
  for (const auto& [name, entry] : jobs_) {
    const v1::Job& record = entry->state.record();
    const bool gone = entry->state.over() || std::ranges::none_of(record.members(), IsHeard);
    if (gone && (oldest == nullptr || record.serial() < oldest->serial())) {
      oldest = &record;
    }
  }
  if (oldest == nullptr) {
    return Exhausted("a coordinator runs at most ", kMaxJobs,
                     " jobs. Wait for one to end, or start another coordinator.");
  }
  const std::string name = oldest->name();
  SK_RETURN_IF_ERROR(store_.Erase(name));
  jobs_.erase(name);
  return absl::OkStatus();
}

}  // namespace shardkeep
