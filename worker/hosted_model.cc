#include "worker/hosted_model.h"

#include "common/layout.h"
#include "common/logging.h"
#include "common/wire.h"
#include "worker/attachment.h"
#include "worker/conduit.h"
#include "worker/start.h"
#include "worker/step_driver.h"

namespace shardkeep {

HostedModel::HostedModel(const Surroundings& surroundings, v1::Open open, Reply reply)
    : surroundings_(surroundings),
      term_(std::make_shared<Term>(surroundings_.options.credentials)) {
  line_.Attach(std::move(reply), /*inherits=*/false);
  thread_ = std::thread(
      [this, open = std::move(open), answer = line_.Connect(term())] { Run(Open(open, answer)); });
}

HostedModel::HostedModel(const Surroundings& surroundings, ModelId id)
    : surroundings_(surroundings), id_(id) {
  estate_.kept = true;
  thread_ = std::thread([this] { Run(Inherit()); });
}

HostedModel::~HostedModel() {
  line_.Detach();
  Fail(Aborted("rank ", surroundings_.options.rank, "'s worker was stopped."));
  thread_.join();
}

// ---- On other threads

bool HostedModel::orphaned() const {
  const absl::MutexLock lock(&mutex_);
  return estate_.kept && failure_.ok() && !departure_ && !line_.attached();
}

absl::Status HostedModel::Adopt(const v1::Open& open, Reply reply) {
  {
    const auto known = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return has_spec_ || !failure_.ok();
    };
    const absl::MutexLock lock(&mutex_, absl::Condition(&known));  // RecallSpec has a deadline.
    SK_RETURN_IF_ERROR(failure_);
  }
  const ModelSpec offered = FromProto(open.spec());
  SK_RETURN_IF_ERROR(Validate(offered));
  SK_RETURN_IF_ERROR(
      WithContext("the job is training another model",
                  CheckAgreement(surroundings_.options.rank, offered, 0, estate_.spec)));
  dismissed_ = false;
  line_.Attach(std::move(reply), /*inherits=*/true);
  absl::Status failure = Check();  // It may have come too early to be told.
  if (!failure.ok()) line_.Detach();
  return failure;
}

void HostedModel::Leave(const std::string& reason, bool crashed) {
  const bool took_part = line_.Detach();
  const absl::Status status = Aborted(reason);
  std::shared_ptr<Term> term = this->term();
  if (kept() && (crashed || !took_part)) {
    // A term that no trainer has been in can take the next.
    if (term && took_part) term->Halt(status);
    return;
  }
  {
    const absl::MutexLock lock(&mutex_);
    term = term_;
    departure_.emplace().set_ticket(ToWire(ticket_));
    departure_->mutable_departure()->set_reason(reason);
    departure_->mutable_departure()->set_meetings(term ? term->attendance.Leave(status) : 1);
    if (term && kept()) departure_->set_generation(term->number);
  }
  if (term) {
    if (Generation* const live = term->generation()) live->fetcher().Abandon();
    term->requests.Close(status);
    if (!term->attendance.Check().ok()) term->HaltWhenConfirmed(status);
  }
  ReportDeparture();
}

void HostedModel::Fail(const absl::Status& status) {
  std::shared_ptr<Term> term;
  {
    const absl::MutexLock lock(&mutex_);
    if (!failure_.ok()) return;
    failure_ = status;
    term = term_;
  }
  if (term) term->Halt(status);
  if (!line_.attached()) return;
  LogInfo("a model has failed: ", status.message());
  v1::WorkerMessage message;
  *message.mutable_failed() = ToProto(status);
  line_.Tell(std::move(message));
}

void HostedModel::Evict(const absl::Status& status) {
  evicted_ = true;
  Fail(status);
}

std::optional<ModelId> HostedModel::id() const {
  const absl::MutexLock lock(&mutex_);
  return id_;
}

void HostedModel::OnNews(const v1::ModelNews& news) {
  if (news.has_error() || news.closed()) {
    peers_done_ = true;
    return Fail(news.has_error() ? FromProto(news.error())
                                 : Aborted("the coordinator has no record of the model any more."));
  }
  const std::shared_ptr<Term> term = this->term();
  if (!term || news.generation() < term->number) return;
  if (estate_.kept && news.generation() > term->number) {
    term->Halt(Aborted("another member has ended the generation."));
  } else if (news.has_departure()) {
    term->attendance.Limit(news.departure().meetings(), Aborted(news.departure().reason()));
    if (const absl::Status status = term->attendance.Check(); !status.ok()) {
      term->HaltWhenConfirmed(status);
    }
  }
}

std::shared_ptr<Term> HostedModel::term() const {
  const absl::MutexLock lock(&mutex_);
  return term_;
}

absl::StatusOr<std::shared_ptr<Shard>> HostedModel::FindShare(const v1::Share& share) const {
  for (const auto& state : estate_.custody.Held()) {
    const auto holding = std::static_pointer_cast<Holding>(state);
    Shard* const shard =
        share.members() == 0 ? holding->own.get() : holding->Find(share.members(), share.member());
    if (shard != nullptr) return std::shared_ptr<Shard>(holding, shard);
  }
  return Refused("this worker does not hold that shard.");
}

absl::StatusOr<std::string> HostedModel::ReadForPeer(const v1::ReadRequest& request) const {
  // Until it has heard that a new layout is stored, this worker holds two.
  const std::shared_ptr<Term> term = request.has_share() ? nullptr : this->term();
  Generation* const live = term ? term->generation() : nullptr;
  SK_ASSIGN_OR_RETURN(const auto shard,
                      live != nullptr ? live->holding().own : FindShare(request.share()));
  return shard->gate().Read(request.version(), request.range(),
                            surroundings_.membership.lease() / 2);
}

absl::StatusOr<v1::RecallResponse> HostedModel::RecallForPeer(
    const v1::RecallRequest& request) const {
  SK_ASSIGN_OR_RETURN(const auto shard, FindShare(request.share()));
  if (request.has_share()) {
    return shard->gate().Recall(request.version(), request.chunk(),
                                surroundings_.membership.lease() / 2);
  }
  v1::RecallResponse response;
  *response.mutable_spec() = ToProto(estate_.spec);
  return response;
}

bool HostedModel::spent() const {
  return thread_done_ && !line_.attached() && (peers_done_ || !id());
}

// ---- On its own thread

absl::Status HostedModel::Open(const v1::Open& open, Reply reply) {
  const std::shared_ptr<Term> term = this->term();
  Negotiation negotiation(surroundings_, ticket_, [&] { return term->halted(); });
  SK_RETURN_IF_ERROR(negotiation.Offer(open));
  SetSpec(negotiation.spec());
  term->number = negotiation.proposal().model().generation();
  {
    const absl::MutexLock lock(&mutex_);
    id_ = ModelId{negotiation.proposal().model().id()};
  }
  SK_ASSIGN_OR_RETURN(auto shard, negotiation.Answer());
  estate_.custody.Begin(std::make_shared<Holding>(std::move(shard), nullptr), term->number);
  std::shared_ptr<Holding> holding = estate_.holding();
  SK_ASSIGN_OR_RETURN(auto generation, Generation::Connect(
                                           surroundings_, negotiation, holding->own->store().plan(),
                                           [&](Lane*) { return holding; }, term->interrupt));
  SK_RETURN_IF_ERROR(term->Install(std::move(generation)));
  SK_RETURN_IF_ERROR(negotiation.AwaitParent());
  const StepContext context = ContextOf(*term, std::move(reply));
  SK_RETURN_IF_ERROR(AnswerOpen(context, /*inherited=*/false, 0));
  if (negotiation.spec().conduit) return RunConduit(context);
  LogInfo("model \"", negotiation.spec().name, "\" runs on ", NameRanks(negotiation.ranks()),
          " over ", NameOf(negotiation.proposal().transport()));
  SK_RETURN_IF_ERROR(StartModel(context));
  return StepDriver(context, 0).Run();
}

absl::Status HostedModel::Inherit() {
  SK_ASSIGN_OR_RETURN(ModelSpec spec, RecallSpec(surroundings_, *id(), [this] { return Check(); }));
  SetSpec(std::move(spec));
  return absl::OkStatus();
}

void HostedModel::SetSpec(ModelSpec spec) {
  const absl::MutexLock lock(&mutex_);
  estate_.spec = std::move(spec);
  has_spec_ = true;
}

StepContext HostedModel::ContextOf(Term& term, Reply reply) {
  Generation& generation = *term.generation();
  return {surroundings_,   estate_, term, generation, generation.holding().own->store(),
          std::move(reply)};
}

void HostedModel::Run(absl::Status ending) {
  while (CanOutlive(ending)) {
    const auto fault = EndTerm(ending);
    if (!(ending = Check()).ok()) break;
    const uint64_t ended = fault ? term()->number.load() : 0;
    const auto keeping = Rejoin(surroundings_, estate_, *this, *id(), ticket_).Run(ended, fault);
    if (!(ending = keeping.status()).ok()) break;
    const std::shared_ptr<Term> term = this->term();
    if (!keeping->surrender().empty()) {
      if (!(ending = Rescue(*term, *keeping)).ok() && term->halted().ok()) break;
      continue;
    }
    LogInfo("generation ", keeping->generation(), " runs on ",
            NameRanks(RanksOf(keeping->layout())), ", after: ", keeping->cause());
    if (!fault || !fault->has_terms()) ++surroundings_.telemetry.recoveries;
    estate_.saved_steps = keeping->saved_steps();
    surroundings_.device.ReleaseStaging();  // Which the old shards have left.
    const StepContext context = ContextOf(*term, line_.Connect(term));
    ending = StepDriver(context, ShardGate::FirstVersionOf(term->number)).Run();
  }
  Finish(ending);
}

absl::Status HostedModel::Check() const {
  const absl::MutexLock lock(&mutex_);
  return failure_;
}

bool HostedModel::CanOutlive(const absl::Status& ending) const {
  const absl::MutexLock lock(&mutex_);
  if (!estate_.kept || !failure_.ok()) return false;
  if (!term_) return ending.ok();
  // A peer whose trainer has finished will not come back.
  if (!departure_ && !term_->attendance.Check().ok()) return false;
  return absl::IsAborted(ending) || absl::IsCancelled(ending) || absl::IsUnavailable(ending);
}

std::optional<v1::RecoverRequest::Fault> HostedModel::EndTerm(const absl::Status& ending) {
  const std::shared_ptr<Term> term = this->term();
  if (!term) return std::nullopt;
  Generation& generation = *term->generation();
  if (!estate_.planned && ending == term->requests.closed() && term->halted().ok()) {
    // The trainer has finished, and the other members may yet need this one's state.
    generation.Drain();
    resting_ = true;
    term->AwaitHalt();
  }
  // What is being written has all its members yet, and is worth the wait.
  if (estate_.planned) estate_.saver.Await();
  term->Halt(ending);
  if (!Check().ok()) return std::nullopt;
  line_.Interrupt(term->halted());
  estate_.saver.Abandon();
  generation.fetcher().Abandon();
  generation.fetcher().Pause();
  generation.Drain();
  estate_.custody.Fence(generation.votes().Abort());
  if (const absl::Status broken = surroundings_.device.Poll(); !broken.ok()) {
    LogError("the device has failed, so this worker ends and leaves its shards to their twin: ",
             broken.message());
    std::_Exit(1);
  }
  const bool planned = estate_.planned.has_value();
  auto fault = std::exchange(estate_.planned, std::nullopt).value_or(v1::RecoverRequest::Fault());
  fault.set_planned(planned);
  fault.set_cause(ToProto(term->halted()).message());
  return fault;
}

std::shared_ptr<Term> HostedModel::NextTerm(uint64_t generation) {
  std::shared_ptr<Term> last;  // Destroyed after the lock.
  const absl::MutexLock lock(&mutex_);
  last = std::exchange(
      term_, generation == 0 ? nullptr : std::make_shared<Term>(surroundings_.options.credentials));
  if (!term_) return nullptr;
  term_->number = generation;
  term_->attendance.Settle().IgnoreError();
  if (!failure_.ok()) term_->Halt(failure_);
  if (departure_) {
    const absl::Status reason = Aborted(departure_->departure().reason());
    term_->attendance.Leave(reason);
    term_->requests.Close(reason);
  }
  return term_;
}

void HostedModel::OnDismissed() {
  LogInfo("this member has handed its state over, and has left the job");
  dismissed_ = true;
  line_.Dismiss();
}

absl::Status HostedModel::Rescue(Term& term, const v1::Keeping& keeping) {
  v1::Saved saved;
  const StepContext context = ContextOf(term, [&](const v1::WorkerMessage& message) {
    if (message.has_saved()) saved = message.saved();
  });
  v1::Save save;
  save.set_directory(keeping.terms().rescue_directory());
  if (save.directory().empty()) return Aborted(keeping.surrender());
  SK_RETURN_IF_ERROR(estate_.saver.Begin(context, save, ShardGate::FirstVersionOf(term.number)));
  estate_.saver.Await();
  return Aborted(keeping.surrender(), " The job stops. Its state after ",
                 context.store.progress().steps,
                 saved.has_error() ? " steps could not be saved: " + saved.error().message()
                                   : " steps is saved in " + saved.path());
}

void HostedModel::AwaitCulprit(const Term& term) const {
  if (!absl::IsUnavailable(term.generation()->Poll())) return;
  const Deadline deadline(surroundings_.membership.lease());
  for (Backoff backoff; Check().ok() && line_.attached() && !deadline.passed();) backoff.Pause();
}

void HostedModel::Finish(const absl::Status& ending) {
  const std::shared_ptr<Term> term = this->term();
  Generation* const generation = term ? term->generation() : nullptr;
  if (generation != nullptr && surroundings_.options.backend.nccl) AwaitCulprit(*term);
  if (term && !term->attendance.Check().ok()) {
    if (generation != nullptr) generation->AwaitConfirmations();
    // A member has left. Its peers hear that for themselves, but must not be restarted.
    if (estate_.kept)
      surroundings_.membership.Blame(ticket_, term->attendance.Check()).IgnoreError();
    Fail(term->attendance.Check());
  } else if (Check().ok() && (line_.attached() || estate_.kept)) {
    const bool own_words = !term || estate_.kept;
    if (term) term->Halt(ending);
    Fail(surroundings_.membership.Blame(ticket_, own_words ? ending : term->halted()));
  }
  if (generation != nullptr) {
    generation->Drain();
    generation->gate().Seal();
  } else {
    ReportDeparture();  // The first report may have overtaken the offer that it withdraws.
  }
  estate_.saver.Await();
  thread_done_ = true;
}

void HostedModel::ReportDeparture() {
  v1::ReportRequest report;
  {
    const absl::MutexLock lock(&mutex_);
    if (!departure_ || evicted_) return;
    *report.mutable_leave() = *departure_;
  }
  surroundings_.membership.Report(std::move(report));
}

}  // namespace shardkeep
