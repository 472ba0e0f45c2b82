#include "worker/service/model_runtime.h"

#include "absl/strings/match.h"
#include "common/base/logging.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "worker/service/shard_fetch.h"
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
  thread_ = std::thread(
      [this, open = std::move(open), answer = attachment_.Connect(scope())] { Run(open, answer); });
}

ModelRuntime::ModelRuntime(const WorkerOptions& options, Membership& membership,
                           Telemetry& telemetry, ModelId id)
    : options_(options), membership_(membership), telemetry_(telemetry), id_(id) {
  model_.kept = true;
  thread_ = std::thread([this] { Inherit(); });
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
  attachment_.Attach(std::move(reply), /*inherits=*/true);
  Post(WorkerMachine::TrainerAttached{});
  absl::Status failure = Check();  // A failure before Attach could not reach this trainer.
  if (!failure.ok()) attachment_.Detach();
  return failure;
}

void ModelRuntime::Leave(const std::string& reason, v1::Goodbye::Ending ending) {
  const bool took_part = attachment_.Detach();
  const absl::Status status = Aborted(reason);
  const bool failed = ending == v1::Goodbye::ENDING_FAILED;
  if (kept() && (failed || ending == v1::Goodbye::ENDING_CRASHED || !took_part)) {
    // If this trainer never had the model, the generation can go on with the next trainer.
    return Post(WorkerMachine::TrainerCrashed{reason, failed},
                took_part || failed ? status : absl::OkStatus());
  }
  Post(WorkerMachine::TrainerFinished{});
  std::shared_ptr<GenerationScope> scope;
  {
    const absl::MutexLock lock(&mutex_);
    scope = scope_;
    departure_.emplace().set_offer_id(ToWire(offer_id_));
    departure_->mutable_departure()->set_reason(reason);
    departure_->mutable_departure()->set_syncs(scope ? scope->exit_barrier.Leave(status) : 1);
    if (kept()) departure_->set_generation(scope ? scope->number.load() : UINT64_MAX);
    if (ending == v1::Goodbye::ENDING_CUT_SHORT) departure_->set_final_stop_reason(reason);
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
  events_.Push(WorkerMachine::Killed{status});
  if (scope) scope->Halt(status);
  if (!attachment_.attached()) return;
  LogInfo("a model has failed: ", status.message());
  v1::WorkerMessage message;
  *message.mutable_failed() = ToProto(status);
  attachment_.Tell(std::move(message));
}

void ModelRuntime::Post(Event event, const absl::Status& halts) {
  events_.Push(std::move(event));
  if (const auto live = halts.ok() ? nullptr : scope()) live->Halt(halts);
}

void ModelRuntime::ExitWhenSafe(const std::string& reason) {
  if (kept() && !exit_wanted_.test_and_set())
    Post(WorkerMachine::ExitWanted{reason}, Aborted(reason));
}

v1::StopResponse ModelRuntime::Stop(const v1::StopRequest& request) {
  if (request.has_layout_generation() && model_.lifecycle.Supersedes(request.layout_generation())) {
    v1::StopResponse response;
    response.set_phase(v1::StopResponse::PHASE_SUPERSEDED);
    return response;
  }
  if (request.target() == v1::StopRequest::TARGET_WORKER) ExitWhenSafe(request.reason());
  if (request.target() == v1::StopRequest::TARGET_JOB && kept()) {
    Post(WorkerMachine::StopOrdered{request.reason()}, Aborted(request.reason()));
  }
  v1::StopResponse response = rescue_.Answer(request);
  const absl::MutexLock lock(&mutex_);
  if (departure_) response.set_final_stop_reason(departure_->final_stop_reason());
  return response;
}

void ModelRuntime::Disown(const absl::Status& refusal) {
  const absl::StatusOr<v1::Job> job = membership_.FetchJob();
  if (!job.ok() && !absl::IsNotFound(job.status())) return;
  const auto is_own = [&](const v1::Layout::Holder& holder) {
    return holder.incarnation() == membership_.caller().incarnation() && Holds(*job, holder);
  };
  if (job.ok() && std::ranges::any_of(job->keeping().layout().holders(), is_own)) return;
  const absl::Status reason =
      job.ok() ? Aborted(refusal.message(), absl::EndsWith(refusal.message(), ".") ? "" : ".")
               : Aborted("the coordinator has lost its record of the job. Keep its --state.");
  const auto shards = WorkerMachine::JudgeRecord(job.value_or(v1::Job()), *id(),
                                                 model_.lifecycle.stored_generation());
  Post(WorkerMachine::Disowned{reason, shards}, reason);
}

bool ModelRuntime::OnDisowned(const absl::Status& reason) {
  // The members of a model that is not kept have nowhere to save, and need no coordinator to train.
  if (!model_.kept && absl::IsNotFound(reason) && has_trainer() && id()) return false;
  standing_ = Standing::kEvicted;
  if (kept()) Disown(reason);
  if (kept()) return false;
  Fail(Aborted(reason.message()));
  return true;
}

std::optional<ModelId> ModelRuntime::id() const {
  const absl::MutexLock lock(&mutex_);
  return id_;
}

void ModelRuntime::OnView(const v1::ModelView& view, const v1::JobView& job) {
  if (view.has_error() || view.closed()) {
    standing_ = Standing::kReleased;
    const absl::Status reason =
        view.has_error() ? FromProto(view.error())
                         : Aborted("the coordinator has no record of the model any more.");
    if (!kept()) return Fail(reason);
    using Shards = WorkerMachine::Disowned::Shards;
    const Shards shards = view.saved()       ? Shards::kSafe
                          : view.has_error() ? Shards::kAtRisk
                                             : Shards::kUnwanted;
    return Post(WorkerMachine::Disowned{reason, shards}, reason);
  }
  if (kept() && job.kept_model() == view.id() && !job.stop_reason().empty()) {
    return Post(WorkerMachine::StopOrdered{job.stop_reason()}, Aborted(job.stop_reason()));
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
  return phase_ == Phase::kDone && !has_trainer() && (standing_ != Standing::kMember || !id());
}

// ---- On its own thread

void ModelRuntime::Run(const v1::Open& open, Reply reply) {
  const Ending ending = RunFirstGeneration(open, std::move(reply));
  if (ending.ok()) model_.kept_at = model_.lifecycle.seen();
  model_.kept ? Keep(EndGeneration(ending)) : Diagnose(ending.status());
  Finish();
}

void ModelRuntime::Inherit() {
  absl::StatusOr<ModelSpec> spec = FetchSpec(options_, membership_, *id(), [this] {
    // Without shards there is nothing to wait for.
    return standing_ == Standing::kMember ? Check() : Aborted("the job has ended.");
  });
  if (spec.ok()) {
    SetSpec(*std::move(spec));
    Keep(std::nullopt);
  } else {
    Fail(spec.status());
  }
  Finish();
}

ModelRuntime::Ending ModelRuntime::RunFirstGeneration(const v1::Open& open, Reply reply) {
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
  model_.Describe(*shards, scope->data_plane()->members());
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

void ModelRuntime::SetSpec(ModelSpec spec) {
  const absl::MutexLock lock(&mutex_);
  model_.spec = std::move(spec);
  has_spec_ = true;
}

absl::Status ModelRuntime::Check() const {
  const absl::MutexLock lock(&mutex_);
  return failure_;
}

void ModelRuntime::AwaitFailedPeer(const GenerationScope& scope) const {
  if (!absl::IsUnavailable(scope.data_plane()->Poll())) return;
  const Deadline deadline(membership_.lease());
  for (Backoff backoff; Check().ok() && attachment_.attached() && !deadline.passed();)
    backoff.Pause();
}

void ModelRuntime::Diagnose(const absl::Status& ending) {
  const std::shared_ptr<GenerationScope> scope = this->scope();
  DataPlane* const plane = scope->data_plane();
  if (plane != nullptr && options_.backend.nccl) AwaitFailedPeer(*scope);
  if (!scope->exit_barrier.Check().ok()) {
    if (plane != nullptr) plane->AwaitConfirmations();
    Fail(scope->exit_barrier.Check());  // A member has left. Its peers hear that for themselves.
  } else if (Check().ok() && attachment_.attached()) {
    scope->Halt(ending);
    Fail(membership_.ReportFault(offer_id_, scope->halted()));
  }
}

void ModelRuntime::Finish() {
  const std::shared_ptr<GenerationScope> scope = this->scope();
  if (DataPlane* const plane = scope ? scope->data_plane() : nullptr) {
    plane->Drain();
    plane->shard().reader().Seal();
  } else if (!model_.kept) {
    ReportDeparture();  // The first report may have overtaken the offer that it withdraws.
  }
  model_.saver.Await();
  events_.Close(absl::CancelledError());
  rescue_.End();
  phase_ = Phase::kDone;
}

void ModelRuntime::ReportDeparture() {
  v1::ReportRequest report;
  {
    const absl::MutexLock lock(&mutex_);
    if (!departure_ || standing_ == Standing::kEvicted) return;
    *report.mutable_leave() = *departure_;
  }
  membership_.Report(std::move(report));
}

}  // namespace shardkeep
