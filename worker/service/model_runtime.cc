#include "worker/service/model_runtime.h"

#include "common/base/logging.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "worker/step/handover.h"
#include "worker/step/reshard_channel.h"
#include "worker/step/start.h"
#include "worker/step/step_driver.h"

namespace shardkeep {

ModelRuntime::ModelRuntime(const WorkerOptions& options, Membership& membership,
                           Telemetry& telemetry, v1::Open open, Reply reply)
    : options_(options),
      membership_(membership),
      telemetry_(telemetry),
      scope_(std::make_shared<GenerationScope>(options_.credentials)) {
  attachment_.Attach(std::move(reply), /*inherits=*/false);
  thread_ = std::thread([this, open = std::move(open), answer = attachment_.Connect(scope())] {
    Run(Open(open, answer));
  });
}

ModelRuntime::ModelRuntime(const WorkerOptions& options, Membership& membership,
                           Telemetry& telemetry, ModelId id)
    : options_(options), membership_(membership), telemetry_(telemetry), id_(id) {
  model_.kept = true;
  thread_ = std::thread([this] { Run(Inherit()); });
}

ModelRuntime::~ModelRuntime() {
  attachment_.Detach();
  Fail(Aborted("rank ", options_.rank, "'s worker was stopped."));
  thread_.join();
}

// ---- On other threads

bool ModelRuntime::orphaned() const {
  const absl::MutexLock lock(&mutex_);
  return model_.kept && failure_.ok() && !departure_ && !attachment_.attached();
}

absl::Status ModelRuntime::Adopt(const v1::Open& open, Reply reply) {
  {
    const auto known = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return has_spec_ || !failure_.ok();
    };
    const absl::MutexLock lock(&mutex_, absl::Condition(&known));  // FetchSpec has a deadline.
    SK_RETURN_IF_ERROR(failure_);
  }
  const ModelSpec offered = FromProto(open.spec());
  SK_RETURN_IF_ERROR(Validate(offered));
  SK_RETURN_IF_ERROR(WithContext("the job is training another model",
                                 CheckAgreement(options_.rank, offered, 0, model_.spec)));
  dismissed_ = false;
  attachment_.Attach(std::move(reply), /*inherits=*/true);
  absl::Status failure = Check();  // A failure before Attach could not reach this trainer.
  if (!failure.ok()) attachment_.Detach();
  return failure;
}

void ModelRuntime::Leave(const std::string& reason, bool crashed) {
  const bool took_part = attachment_.Detach();
  const absl::Status status = Aborted(reason);
  std::shared_ptr<GenerationScope> scope = this->scope();
  if (kept() && (crashed || !took_part)) {
    // If this trainer never had the model, the generation can go on with the next trainer.
    if (scope && took_part) scope->Halt(status);
    return;
  }
  {
    const absl::MutexLock lock(&mutex_);
    scope = scope_;
    departure_.emplace().set_offer_id(ToWire(offer_id_));
    departure_->mutable_departure()->set_reason(reason);
    departure_->mutable_departure()->set_syncs(scope ? scope->exit_barrier.Leave(status) : 1);
    if (scope && kept()) departure_->set_generation(scope->number);
  }
  if (scope) {
    if (DataPlane* const live = scope->data_plane()) live->fetcher().Abandon();
    scope->requests.Close(status);
    if (!scope->exit_barrier.Check().ok()) scope->HaltWhenConfirmed(status);
  }
  ReportDeparture();
}

void ModelRuntime::FailToStart(const absl::Status& cause) {
  if (!model_.kept) Fail(membership_.ReportFault(offer_id_, cause));
}

void ModelRuntime::Fail(const absl::Status& status) {
  std::shared_ptr<GenerationScope> scope;
  {
    const absl::MutexLock lock(&mutex_);
    if (!failure_.ok()) return;
    failure_ = status;
    scope = scope_;
  }
  if (scope) scope->Halt(status);
  if (!attachment_.attached()) return;
  LogInfo("a model has failed: ", status.message());
  v1::WorkerMessage message;
  *message.mutable_failed() = ToProto(status);
  attachment_.Tell(std::move(message));
}

void ModelRuntime::Evict(const absl::Status& status) {
  evicted_ = true;
  Fail(status);
}

std::optional<ModelId> ModelRuntime::id() const {
  const absl::MutexLock lock(&mutex_);
  return id_;
}

void ModelRuntime::OnView(const v1::ModelView& view) {
  if (view.has_error() || view.closed()) {
    peers_done_ = true;
    return Fail(view.has_error() ? FromProto(view.error())
                                 : Aborted("the coordinator has no record of the model any more."));
  }
  const std::shared_ptr<GenerationScope> scope = this->scope();
  if (!scope || view.generation() < scope->number) return;
  if (model_.kept && view.generation() > scope->number) {
    scope->Halt(Aborted("another member has ended the generation."));
  } else if (view.has_departure()) {
    scope->exit_barrier.Limit(view.departure().syncs(), Aborted(view.departure().reason()));
    if (const absl::Status status = scope->exit_barrier.Check(); !status.ok()) {
      scope->HaltWhenConfirmed(status);
    }
  }
}

std::shared_ptr<GenerationScope> ModelRuntime::scope() const {
  const absl::MutexLock lock(&mutex_);
  return scope_;
}

absl::StatusOr<std::shared_ptr<Shard>> ModelRuntime::FindShare(const v1::Share& share) const {
  for (const auto& state : model_.lifecycle.Held()) {
    const auto shards = std::static_pointer_cast<ShardSet>(state);
    Shard* const shard =
        share.members() == 0 ? shards->own.get() : shards->Find(share.members(), share.member());
    if (shard != nullptr) return std::shared_ptr<Shard>(shards, shard);
  }
  return Refused("this worker does not hold that shard.");
}

absl::StatusOr<std::string> ModelRuntime::ReadForPeer(const v1::ReadRequest& request) const {
  // This worker holds two sets of shards until it has heard that the new layout is stored.
  const std::shared_ptr<GenerationScope> scope = request.has_share() ? nullptr : this->scope();
  DataPlane* const live = scope ? scope->data_plane() : nullptr;
  SK_ASSIGN_OR_RETURN(const auto shard,
                      live != nullptr ? live->shards().own : FindShare(request.share()));
  return shard->reader().Read(ShardVersion{request.version()}, request.range(),
                              membership_.lease() / 2);
}

absl::StatusOr<v1::ReadMetadataResponse> ModelRuntime::ReadMetadataForPeer(
    const v1::ReadMetadataRequest& request) const {
  SK_ASSIGN_OR_RETURN(const auto shard, FindShare(request.share()));
  if (request.has_share()) {
    return shard->reader().ReadMetadata(ShardVersion{request.version()}, request.chunk(),
                                        membership_.lease() / 2);
  }
  v1::ReadMetadataResponse response;
  *response.mutable_spec() = ToProto(model_.spec);
  return response;
}

bool ModelRuntime::disposable() const {
  return thread_done_ && !attachment_.attached() && (peers_done_ || !id());
}

// ---- On its own thread

absl::Status ModelRuntime::Open(const v1::Open& open, Reply reply) {
  const std::shared_ptr<GenerationScope> scope = this->scope();
  Negotiation negotiation(options_, membership_, offer_id_, [&] { return scope->halted(); });
  SK_RETURN_IF_ERROR(negotiation.Offer(open));
  SetSpec(negotiation.spec());
  scope->number = negotiation.proposal().model().generation();
  {
    const absl::MutexLock lock(&mutex_);
    id_ = ModelId{negotiation.proposal().model().id()};
  }
  SK_ASSIGN_OR_RETURN(auto shard, negotiation.Answer(telemetry_));
  model_.lifecycle.Begin(std::make_shared<ShardSet>(std::move(shard), nullptr), scope->number);
  std::shared_ptr<ShardSet> shards = model_.shards();
  SK_ASSIGN_OR_RETURN(auto plane, DataPlane::Connect(
                                      options_, telemetry_, membership_.lease(), negotiation,
                                      shards->own->store().plan(), [&](Lane*) { return shards; },
                                      scope->interrupt));
  SK_RETURN_IF_ERROR(scope->Install(std::move(plane)));
  SK_RETURN_IF_ERROR(negotiation.AwaitParent());
  const TrainerEndpoint trainer(options_, *scope, std::move(reply));
  SK_RETURN_IF_ERROR(Handover(options_, membership_.lease(), model_, *scope, trainer)
                         .AnswerOpen(/*inherited=*/false, ShardVersion{}));
  if (negotiation.spec().reshard_channel) {
    return RunReshardChannel(*scope->data_plane(), scope->exit_barrier, trainer,
                             {telemetry_.timeline, options_.delays});
  }
  LogInfo("model \"", negotiation.spec().name, "\" runs on ", NameRanks(negotiation.ranks()),
          " over ", NameOf(negotiation.proposal().transport()));
  SK_RETURN_IF_ERROR(StartModel(*scope->data_plane(), scope->exit_barrier, trainer));
  return StepDriver(options_, membership_, telemetry_, model_, *scope, trainer, {}).Run();
}

absl::Status ModelRuntime::Inherit() {
  SK_ASSIGN_OR_RETURN(ModelSpec spec,
                      FetchSpec(options_, membership_, *id(), [this] { return Check(); }));
  SetSpec(std::move(spec));
  return absl::OkStatus();
}

void ModelRuntime::SetSpec(ModelSpec spec) {
  const absl::MutexLock lock(&mutex_);
  model_.spec = std::move(spec);
  has_spec_ = true;
}

void ModelRuntime::Run(absl::Status ending) {
  while (CanRecover(ending)) {
    const auto fault = EndScope(ending);
    if (!(ending = Check()).ok()) break;
    const uint64_t ended = fault ? scope()->number.load() : 0;
    const auto keeping =
        WorkerRecovery(options_, membership_, telemetry_, model_, *this, *id(), offer_id_)
            .Run(ended, fault);
    if (!(ending = keeping.status()).ok()) break;
    const std::shared_ptr<GenerationScope> scope = this->scope();
    if (!keeping->stop_reason().empty()) {
      if (!(ending = Rescue(*scope, *keeping)).ok() && scope->halted().ok()) break;
      continue;
    }
    LogInfo("generation ", keeping->generation(), " runs on ",
            NameRanks(RanksOf(keeping->layout())), ", after: ", keeping->cause());
    if (!fault || !fault->has_policy()) ++telemetry_.recoveries;
    model_.saved_steps = keeping->saved_steps();
    device_.ReleaseStaging();  // This frees the pinned memory of the old shards.
    const TrainerEndpoint trainer(options_, *scope, attachment_.Connect(scope));
    const ShardVersion first = VersionedReader::FirstVersionOf(scope->number);
    ending = StepDriver(options_, membership_, telemetry_, model_, *scope, trainer, first).Run();
  }
  Finish(ending);
}

absl::Status ModelRuntime::Check() const {
  const absl::MutexLock lock(&mutex_);
  return failure_;
}

bool ModelRuntime::CanRecover(const absl::Status& ending) const {
  const absl::MutexLock lock(&mutex_);
  if (!model_.kept || !failure_.ok()) return false;
  if (!scope_) return ending.ok();
  // A peer whose trainer has finished will not come back.
  if (!departure_ && !scope_->exit_barrier.Check().ok()) return false;
  return absl::IsAborted(ending) || absl::IsCancelled(ending) || absl::IsUnavailable(ending);
}

std::optional<v1::RecoverRequest::Fault> ModelRuntime::EndScope(const absl::Status& ending) {
  const std::shared_ptr<GenerationScope> scope = this->scope();
  if (!scope) return std::nullopt;
  DataPlane& plane = *scope->data_plane();
  if (!model_.planned && ending == scope->requests.closed() && scope->halted().ok()) {
    // The trainer has finished, and the other members may yet need this one's state.
    plane.Drain();
    idle_ = true;
    scope->AwaitHalt();
  }
  // After a planned end all members are still there, so a checkpoint in progress can finish.
  if (model_.planned) model_.saver.Await();
  scope->Halt(ending);
  if (!Check().ok()) return std::nullopt;
  attachment_.Interrupt(scope->halted());
  model_.saver.Abandon();
  plane.fetcher().Abandon();
  plane.fetcher().Pause();
  plane.Drain();
  model_.lifecycle.EndGeneration(plane.votes().Abort());
  if (const absl::Status broken = device_.Poll(); !broken.ok()) {
    LogError("the device has failed, so this worker ends and leaves its shards to their twin: ",
             broken.message());
    std::_Exit(1);
  }
  const bool planned = model_.planned.has_value();
  auto fault = std::exchange(model_.planned, std::nullopt).value_or(v1::RecoverRequest::Fault());
  fault.set_planned(planned);
  fault.set_cause(ToProto(scope->halted()).message());
  return fault;
}

std::shared_ptr<GenerationScope> ModelRuntime::NextScope(uint64_t generation) {
  std::shared_ptr<GenerationScope> last;  // It is destroyed after the lock is released.
  const absl::MutexLock lock(&mutex_);
  last = std::exchange(
      scope_, generation == 0 ? nullptr : std::make_shared<GenerationScope>(options_.credentials));
  if (!scope_) return nullptr;
  scope_->number = generation;
  scope_->exit_barrier.Settle().IgnoreError();
  if (!failure_.ok()) scope_->Halt(failure_);
  if (departure_) {
    const absl::Status reason = Aborted(departure_->departure().reason());
    scope_->exit_barrier.Leave(reason);
    scope_->requests.Close(reason);
  }
  return scope_;
}

void ModelRuntime::OnDismissed() {
  LogInfo("this member has handed its state over, and has left the job");
  dismissed_ = true;
  attachment_.Dismiss();
}

absl::Status ModelRuntime::Rescue(GenerationScope& scope, const v1::Keeping& keeping) {
  v1::Saved saved;
  const auto note = [&](const v1::WorkerMessage& message) {
    if (message.has_saved()) saved = message.saved();
  };
  v1::Save save;
  save.set_directory(keeping.policy().rescue_directory());
  if (save.directory().empty()) return Aborted(keeping.stop_reason());
  SK_RETURN_IF_ERROR(
      model_.BeginSave(save, scope, VersionedReader::FirstVersionOf(scope.number), note));
  model_.saver.Await();
  return Aborted(keeping.stop_reason(), " The job stops. Its state after ",
                 scope.data_plane()->store().progress().steps,
                 saved.has_error() ? " steps could not be saved: " + saved.error().message()
                                   : " steps is saved in " + saved.path());
}

void ModelRuntime::AwaitFailedPeer(const GenerationScope& scope) const {
  if (!absl::IsUnavailable(scope.data_plane()->Poll())) return;
  const Deadline deadline(membership_.lease());
  for (Backoff backoff; Check().ok() && attachment_.attached() && !deadline.passed();)
    backoff.Pause();
}

void ModelRuntime::Finish(const absl::Status& ending) {
  const std::shared_ptr<GenerationScope> scope = this->scope();
  DataPlane* const plane = scope ? scope->data_plane() : nullptr;
  if (plane != nullptr && options_.backend.nccl) AwaitFailedPeer(*scope);
  if (scope && !scope->exit_barrier.Check().ok()) {
    if (plane != nullptr) plane->AwaitConfirmations();
    // A member has left. Its peers hear that for themselves, but must not be restarted.
    if (model_.kept) membership_.ReportFault(offer_id_, scope->exit_barrier.Check()).IgnoreError();
    Fail(scope->exit_barrier.Check());
  } else if (Check().ok() && (attachment_.attached() || model_.kept)) {
    const bool use_ending = !scope || model_.kept;
    if (scope) scope->Halt(ending);
    Fail(membership_.ReportFault(offer_id_, use_ending ? ending : scope->halted()));
  }
  if (plane != nullptr) {
    plane->Drain();
    plane->shard().reader().Seal();
  } else {
    ReportDeparture();  // The first report may have overtaken the offer that it withdraws.
  }
  model_.saver.Await();
  thread_done_ = true;
}

void ModelRuntime::ReportDeparture() {
  v1::ReportRequest report;
  {
    const absl::MutexLock lock(&mutex_);
    if (!departure_ || evicted_) return;
    *report.mutable_leave() = *departure_;
  }
  membership_.Report(std::move(report));
}

}  // namespace shardkeep
