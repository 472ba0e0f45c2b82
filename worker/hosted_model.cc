#include "worker/hosted_model.h"

#include "common/logging.h"
#include "common/wire.h"
#include "worker/start.h"
#include "worker/step_driver.h"

namespace shardkeep {

HostedModel::HostedModel(const Surroundings& surroundings, v1::Open open, Reply reply)
    : surroundings_(surroundings),
      reply_(std::move(reply)),
      thread_([this, open = std::move(open)] { Run(open); }) {}

HostedModel::~HostedModel() {
  trainer_knows_ = true;
  Halt(Aborted("rank ", surroundings_.options.rank, "'s worker was stopped."));
  thread_.join();
}

void HostedModel::Deliver(v1::TrainerMessage request) {
  Generation* const live = request.has_fetch() || request.has_read() ? generation() : nullptr;
  if (live == nullptr || (request.fetch().together() && live->gathers_together())) {
    return requests_.Push(std::move(request));
  }
  live->fetcher().Serve(std::move(request), reply_);
}

void HostedModel::Leave(const std::string& reason) {
  trainer_knows_ = true;
  if (Generation* const live = generation()) live->fetcher().Abandon();
  const absl::Status status = Aborted(reason);
  {
    const absl::MutexLock lock(&mutex_);
    departure_.emplace().set_reason(reason);
    departure_->set_meetings(attendance_.Leave(status));
  }
  requests_.Close(status);
  if (!attendance_.Check().ok()) Halt(status);
  ReportDeparture();
}

void HostedModel::Fail(const absl::Status& status) {
  const bool tell = !trainer_knows_.exchange(true);
  Halt(status);
  if (!tell) return;
  LogInfo("a model has failed: ", status.message());
  v1::WorkerMessage message;
  *message.mutable_failed() = ToProto(status);
  reply_(std::move(message));
}

std::optional<ModelId> HostedModel::id() const {
  const absl::MutexLock lock(&mutex_);
  return id_;
}

void HostedModel::OnNews(const v1::ModelNews& news) {
  if (news.has_error() || news.closed()) {
    peers_done_ = true;
    Fail(news.has_error() ? FromProto(news.error())
                          : Aborted("the coordinator has no record of the model any more."));
  } else if (news.has_departure()) {
    attendance_.Limit(news.departure().meetings(), Aborted(news.departure().reason()));
    if (const absl::Status status = attendance_.Check(); !status.ok()) Fail(status);
  }
}

absl::StatusOr<v1::Decision> HostedModel::RelayVote(const v1::Ballot& ballot) {
  Generation* const live = generation();
  if (live == nullptr) return Refused("the model has not started.");
  return live->votes().Relay(ballot);
}

absl::StatusOr<std::string> HostedModel::ReadForPeer(const v1::ReadRequest& request) {
  Generation* const live = generation();
  if (live == nullptr) return Refused("the model has not started.");
  return live->gate().Read(request.version(), request.range(),
                           surroundings_.membership.lease() / 2);
}

Generation* HostedModel::generation() const {
  const absl::MutexLock lock(&mutex_);
  return generation_.get();
}

bool HostedModel::spent() const {
  const absl::MutexLock lock(&mutex_);
  return thread_done_ && departure_ && (peers_done_ || !id_);
}

void HostedModel::Run(const v1::Open& open) {
  const absl::Status status = Live(open);
  if (generation_ && surroundings_.options.backend.nccl) AwaitCulprit();
  if (!attendance_.Check().ok()) {
    Fail(attendance_.Check());  // A member has left. Its peers hear that for themselves.
  } else if (!trainer_knows_) {
    Halt(status);
    Fail(surroundings_.membership.Blame(ticket_, halted()));
  }
  if (generation_) {
    generation_->Drain();
    generation_->gate().Seal();
  } else {
    ReportDeparture();  // The first report may have overtaken the offer that it withdraws.
  }
  thread_done_ = true;
}

void HostedModel::AwaitCulprit() const {
  if (!absl::IsUnavailable(generation_->Poll())) return;
  const Deadline deadline(surroundings_.membership.lease());
  for (Backoff backoff; !trainer_knows_ && !deadline.passed();) backoff.Pause();
}

absl::Status HostedModel::Live(const v1::Open& open) {
  Negotiation negotiation(surroundings_, ticket_, [this] { return halted(); });
  SK_RETURN_IF_ERROR(negotiation.Offer(open));
  {
    const absl::MutexLock lock(&mutex_);
    id_ = ModelId{negotiation.proposal().model().id()};
  }
  SK_ASSIGN_OR_RETURN(store_, negotiation.Answer());
  SK_ASSIGN_OR_RETURN(auto generation,
                      Generation::Connect(surroundings_, negotiation, *store_, interrupt_));
  {
    const absl::MutexLock lock(&mutex_);
    generation_ = std::move(generation);
    SK_RETURN_IF_ERROR(halted_);
  }
  SK_RETURN_IF_ERROR(WithContext("cannot hand the arena to the trainer", HandOverArena()));
  LogInfo("model \"", negotiation.spec().name, "\" runs on ", NameRanks(negotiation.ranks()),
          " over ", NameOf(negotiation.proposal().transport()));
  const StepContext context{.surroundings = surroundings_,
                            .store = *store_,
                            .generation = *generation_,
                            .attendance = attendance_,
                            .requests = requests_,
                            .reply = reply_,
                            .on_fault = [this](const absl::Status& status) { Halt(status); }};
  SK_RETURN_IF_ERROR(StartModel(context));
  return StepDriver(context).Run();
}

absl::Status HostedModel::HandOverArena() {
  v1::WorkerMessage message;
  v1::Opened& opened = *message.mutable_opened();
  opened.set_plan_digest(store_->plan().digest());
  if (const auto& handoff = surroundings_.options.backend.handoff) {
    opened.set_handoff_key(handoff->Put(store_->shared()));
    reply_(std::move(message));
    return absl::OkStatus();
  }
  if (const auto& fences = store_->shared().fences) {
    SK_ASSIGN_OR_RETURN(*opened.mutable_fences(), fences->Export());
  }
  SK_ASSIGN_OR_RETURN(const LocalListener listener, LocalListener::Create());
  opened.set_arena_socket(listener.name());
  reply_(std::move(message));
  SK_ASSIGN_OR_RETURN(const LocalSocket socket,
                      listener.Accept(surroundings_.options.connect_timeout, interrupt_));
  char carrier = 0;
  return socket.Send(BytesOf(carrier), store_->arena().Export());
}

void HostedModel::Halt(const absl::Status& status) {
  const absl::MutexLock lock(&mutex_);
  if (!halted_.ok()) return;
  halted_ = status;
  requests_.Close(status);
  interrupt_.Raise();
  if (generation_) generation_->Abort();
}

absl::Status HostedModel::halted() const {
  const absl::MutexLock lock(&mutex_);
  return halted_;
}

void HostedModel::ReportDeparture() {
  v1::ReportRequest report;
  {
    const absl::MutexLock lock(&mutex_);
    if (!departure_) return;
    *report.mutable_leave()->mutable_departure() = *departure_;
  }
  report.mutable_leave()->set_ticket(ToWire(ticket_));
  surroundings_.membership.Report(std::move(report));
}

}  // namespace shardkeep
