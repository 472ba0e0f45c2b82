#include "worker/peers/membership.h"

#include "common/base/logging.h"
#include "common/net/peer_client.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr int kLeasesOfAbsence = 3;

CallOptions Briefly() { return {.timeout = absl::Seconds(2), .await_coordinator = false}; }

bool IsEviction(const absl::Status& status) {
  return absl::IsPermissionDenied(status) || absl::IsNotFound(status);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Membership>> Membership::Join(const Address& coordinator,
                                                             const Credentials& credentials,
                                                             v1::RegisterRequest registration,
                                                             const CallOptions& call,
                                                             Observer& observer) {
  std::unique_ptr<Membership> membership(
      new Membership(coordinator, credentials, std::move(registration), observer));
  SK_RETURN_IF_ERROR(membership->Register(call));
  membership->heartbeat_ = std::thread([self = membership.get()] { self->KeepLease(); });
  return membership;
}

Membership::Membership(const Address& coordinator, const Credentials& credentials,
                       v1::RegisterRequest registration, Observer& observer)
    : address_(coordinator.ToString()),
      credentials_(credentials),
      client_(coordinator, credentials),
      observer_(observer),
      registration_(std::move(registration)) {
  registration_.mutable_caller()->set_incarnation(RandomId());
}

void Membership::Deregister() {
  if (!heartbeat_.joinable()) return;
  stopping_.Notify();
  v1::ReportRequest report;
  report.mutable_change()->set_state(v1::MEMBER_STATE_STOPPED);
  report.mutable_change()->set_reason(
      absl::StrCat("rank ", caller().rank(), "'s worker was stopped"));
  Report(std::move(report));  // This also wakes the heartbeat that waits at the coordinator.
  heartbeat_.join();
}

void Membership::Report(v1::ReportRequest report) {
  *report.mutable_caller() = caller();
  {
    const absl::MutexLock lock(&reports_mutex_);
    reports_.push_back(std::move(report));
  }
  DeliverReports();
}

absl::Status Membership::ReportFault(OfferId offer_id, const absl::Status& seen) {
  v1::ReportRequest report;
  *report.mutable_caller() = caller();
  report.mutable_fault()->set_offer_id(ToWire(offer_id));
  *report.mutable_fault()->mutable_error() = ToProto(seen);
  const auto response = client_.Call(report, Briefly());
  if (response.ok()) return FromProto(response->cause());
  const absl::MutexLock lock(&reports_mutex_);
  reports_.push_back(std::move(report));
  return seen;
}

v1::JobView Membership::job_view() const {
  const absl::MutexLock lock(&mutex_);
  return job_view_;
}

absl::StatusOr<v1::Job> Membership::FetchJob() const {
  v1::GetStatusRequest request;
  request.set_job(caller().job());
  SK_ASSIGN_OR_RETURN(const auto response, client_.Call(request, Briefly()));
  return response.jobs(0);
}

absl::Status Membership::AskToLeave() const {
  v1::DrainRequest request;
  request.set_job(caller().job());
  request.add_ranks(caller().rank());
  request.set_if_spare(true);
  return client_.Call(request, Briefly()).status();
}

v1::Caller Membership::caller() const {
  const absl::MutexLock lock(&mutex_);
  return registration_.caller();
}

bool Membership::in_touch() const {
  const absl::MutexLock lock(&mutex_);
  return absl::Nanoseconds(NowNs() - last_contact_ns_) < lease_;
}

absl::Status Membership::Register(const CallOptions& call) {
  v1::RegisterRequest request;
  {
    const absl::MutexLock lock(&mutex_);
    request = registration_;
  }
  SK_ASSIGN_OR_RETURN(const auto response, client_.Call(request, call));
  if (lease_ == absl::ZeroDuration()) lease_ = absl::Milliseconds(response.lease_ms());
  const absl::MutexLock lock(&mutex_);
  job_view_ = response.job();
  return absl::OkStatus();
}

absl::Status Membership::BeforeCall(const absl::Status& checked) {
  SK_RETURN_IF_ERROR(checked);
  DeliverReports();
  const absl::MutexLock lock(&mutex_);
  if (absl::Nanoseconds(NowNs() - last_contact_ns_) < kLeasesOfAbsence * lease_) return checked;
  return Unavailable("cannot reach the coordinator at ", address_,
                     ". Start it again, with the same --state.");
}

void Membership::DeliverReports() {
  const absl::MutexLock lock(&reports_mutex_);
  while (!reports_.empty()) {
    const absl::Status status = client_.Call(reports_.front(), Briefly()).status();
    if (absl::IsUnavailable(status) || absl::IsInternal(status)) return;
    reports_.pop_front();
  }
}

void Membership::KeepLease() {
  v1::HeartbeatRequest beat;
  bool registered = true;
  absl::Status last;
  while (!stopping_.HasBeenNotified()) {
    const absl::Status status = registered ? Beat(beat) : Register(Briefly());
    if (stopping_.HasBeenNotified()) return;
    if (status != last) {
      status.ok() ? LogInfo("in touch with the coordinator again") : LogWarning(status.message());
    }
    last = status;
    if (status.ok()) {
      registered = true;
    } else if (IsEviction(status) && observer_.OnDisowned(status)) {
      registered = false;
      beat.Clear();
      const absl::MutexLock lock(&mutex_);
      registration_.mutable_caller()->set_incarnation(RandomId());
    } else {
      stopping_.WaitForNotificationWithTimeout(std::min(lease_ / 10, absl::Seconds(1)));
    }
  }
}

absl::Status Membership::Beat(v1::HeartbeatRequest& request) {
  *request.mutable_caller() = caller();
  const auto asked = std::exchange(*request.mutable_model_ids(), {});
  for (const ModelId id : observer_.HeldModels()) request.add_model_ids(ToWire(id));
  // The revision that this worker has seen says nothing about a model that is new to it.
  if (!std::ranges::equal(asked, request.model_ids())) request.clear_seen_revision();
  *request.mutable_progress() = observer_.progress();
  SK_ASSIGN_OR_RETURN(const auto response,
                      client_.Call(request, {.timeout = lease_ / 3, .await_coordinator = false}));
  {
    const absl::MutexLock lock(&mutex_);
    last_contact_ns_ = NowNs();
    job_view_ = response.job();
  }
  request.set_seen_revision(response.revision());
  observer_.OnView(response);
  DeliverReports();
  *request.mutable_probes() = response.job().probes();
  std::vector<std::jthread> probers;
  for (v1::Probe& probe : *request.mutable_probes()) {
    probers.emplace_back([&] { probe.set_result(Probe(probe.address())); });
  }
  return absl::OkStatus();
}

v1::Probe::Result Membership::Probe(const std::string& address) const {
  // This worker's own lease runs meanwhile.
  const absl::Duration timeout = lease_ / 20;
  v1::InspectRequest request;
  request.set_job(caller().job());
  const absl::Status status = PeerClient(credentials_).Call(address, request, timeout).status();
  if (status.ok()) return v1::Probe::RESULT_ALIVE;
  const absl::StatusOr<Address> parsed = Address::Parse(address);
  const bool dead = absl::IsUnavailable(status) && parsed.ok() && IsClosedPort(*parsed, timeout);
  return dead ? v1::Probe::RESULT_DEAD : v1::Probe::RESULT_UNKNOWN;
}

}  // namespace shardkeep
