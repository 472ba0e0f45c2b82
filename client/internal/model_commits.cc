// The methods of Model that commit, save, load and resume.
#include <algorithm>
#include <cstring>

#include "client/internal/model_impl.h"
#include "common/base/paths.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

using Commit = TrainerMachine::Commit;
using Timing = TrainerMachine::Timing;

}  // namespace

absl::StatusOr<v1::Step> Model::State::EndPasses(std::span<const ParameterGroup> groups) {
  SK_RETURN_IF_ERROR(CheckStarted());
  SK_RETURN_IF_ERROR(scheduler->Flush());
  v1::Step step;
  for (const ParameterGroup& group : groups) *step.add_groups() = ToProto(group);
  step.set_continues(notes.continues);
  if (notes.continues) return step;  // The step's first update has ended its passes.
  const std::vector<int> observed = scheduler->EndStep();
  step.mutable_observed_order()->Add(observed.begin(), observed.end());
  shards->fetches().EndStep();
  return step;
}

absl::Status Model::State::PostCommit(TrainerMachine::Step event, v1::Step step) {
  SK_RETURN_IF_ERROR(SettleGradients());
  step.set_resumable(resumable);
  if (const auto steps = std::exchange(next_steps, std::nullopt)) step.set_steps(*steps);
  const StepNotes given = std::exchange(notes, {});
  step.mutable_written()->Add(given.written.begin(), given.written.end());
  step.set_other_writes(given.other_writes);
  step.set_partial(given.partial);
  ForgetMeasurements();
  shards->fetches().Forget();
  return channel->PostStep(event, std::move(step));
}

absl::StatusOr<StepOutcome> Model::State::Concluded(
    const absl::StatusOr<v1::WorkerMessage>& answer) {
  SK_RETURN_IF_ERROR(answer.status());
  const v1::Stepped& stepped = answer->stepped();
  used.emplace(stepped.used().begin(), stepped.used().end());
  if (const auto& order = stepped.order(); !order.empty()) {
    scheduler->SetOrder({order.begin(), order.end()});
  }
  if (!stepped.has_refusal()) all_resumable = stepped.resumable();
  for (v1::Edit& edit : std::exchange(postponed, {})) {
    const std::vector<int> tensors(edit.tensors().begin(), edit.tensors().end());
    edit.clear_tensors();
    SK_RETURN_IF_ERROR(Edit(std::move(edit), tensors));
  }
  SK_RETURN_IF_ERROR(channel->AwaitLaunches());
  arena->ReleaseSpilled();
  if (stepped.has_refusal()) return FromProto(stepped.refusal());
  if (!overlap.broadcast && !stepped.pause()) {
    SK_RETURN_IF_ERROR(channel->AwaitWeights(0, plan.bucket_count()));
  }
  return stepped.skipped() ? StepOutcome::kSkipped : StepOutcome::kCommitted;
}

void Model::SetStepNotes(StepNotes notes) { state_->notes = std::move(notes); }

absl::StatusOr<StepOutcome> Model::Step(std::span<const ParameterGroup> groups) {
  SK_ASSIGN_OR_RETURN(v1::Step step, state_->EndPasses(groups));
  SK_RETURN_IF_ERROR(state_->PostCommit({Commit::kUpdate, Timing::kFinal}, std::move(step)));
  return state_->Concluded(state_->channel->AwaitAnswer());
}

int64_t Model::committed_steps() const { return state_->machine().steps(); }

void Model::SetCommittedSteps(int64_t steps) { state_->next_steps = steps; }

absl::Status Model::Track(absl::string_view state) {
  if (!state_->machine().deferred()) SK_RETURN_IF_ERROR(state_->CheckStarted());
  return state_->channel->Track(state);
}

absl::Status Model::BeginStep(std::span<const ParameterGroup> groups) {
  SK_ASSIGN_OR_RETURN(v1::Step step, state_->EndPasses(groups));
  return state_->PostCommit({Commit::kUpdate, Timing::kDeferred}, std::move(step));
}

absl::Status Model::State::AfterRead(absl::Status status) const {
  if (!machine().kept() || !absl::IsAborted(status) || !channel->failure().ok()) return status;
  SK_RETURN_IF_ERROR(channel->AwaitInterruption());
  return status;
}

absl::StatusOr<StepOutcome> Model::FinishStep(bool early) {
  if (!state_->machine().deferred()) {
    SK_RETURN_IF_ERROR(state_->channel->failure());
    return Refused("call BeginStep first.");
  }
  return state_->Concluded(state_->channel->Conclude(early));
}

absl::Status Model::Flush(bool early) {
  SK_RETURN_IF_ERROR(state_->PostCommit({Commit::kFlush, early ? Timing::kEarly : Timing::kFinal}));
  return state_->Concluded(state_->channel->AwaitAnswer()).status();
}

absl::Status Model::RepeatStep() {
  SK_ASSIGN_OR_RETURN(v1::Step step, state_->EndPasses({}));
  SK_RETURN_IF_ERROR(state_->PostCommit({Commit::kFlush, Timing::kFinal}, std::move(step)));
  return state_->Concluded(state_->channel->AwaitAnswer()).status();
}

bool Model::owes_flush() const { return state_->machine().owes_flush(); }

int Model::passes_in_last_step() const { return state_->scheduler->passes_in_last_step(); }

void Model::SetPassesInLastStep(int passes) { state_->scheduler->SetPassesInLastStep(passes); }

absl::StatusOr<uint64_t> Model::Save(const std::string& directory, const SaveOptions& options) {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(CheckRange("keep_last", options.keep_last, 0, kMaxElements));
  SK_RETURN_IF_ERROR(state_->scheduler->Flush());
  v1::TrainerMessage request;
  v1::Save& save = *request.mutable_save();
  const uint64_t id = ++state_->saves;
  save.set_id(id);
  SK_ASSIGN_OR_RETURN(*save.mutable_directory(), WholePath(directory));
  save.set_keep_last(options.keep_last);
  save.set_scheduled(options.scheduled);
  state_->channel->ExpectSave(id);
  SK_RETURN_IF_ERROR(state_->channel->Ask(std::move(request)).status());
  return id;
}

absl::StatusOr<std::optional<std::string>> Model::AwaitSave(uint64_t id, absl::Duration timeout) {
  SK_ASSIGN_OR_RETURN(const auto saved, state_->channel->AwaitSave(id, timeout));
  if (!saved) return std::nullopt;
  if (saved->has_error()) return FromProto(saved->error());
  return saved->path();
}

absl::StatusOr<Resumption> Model::ReadCheckpoint(const std::string& path) {
  return ReadForeignCheckpoint(path, {});
}

absl::StatusOr<Resumption> Model::ReadForeignCheckpoint(
    const std::string& path, const std::map<std::string, Origin>& origins) {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(state_->scheduler->Flush());
  v1::TrainerMessage request;
  SK_ASSIGN_OR_RETURN(*request.mutable_load()->mutable_directory(), WholePath(path));
  for (const auto& [name, origin] : origins) {
    v1::Load::Origin& sent = (*request.mutable_load()->mutable_origins())[name];
    sent.set_name(origin.name);
    sent.set_transposed(origin.transposed);
  }
  SK_ASSIGN_OR_RETURN(const auto answer, state_->channel->Ask(std::move(request)));
  const v1::Loaded& loaded = answer.loaded();
  if (loaded.has_error()) return FromProto(loaded.error());
  Resumption found{.steps = loaded.steps(),
                   .tracked = state_->channel->received().Join(),
                   .exact = loaded.exact(),
                   .borrowed = loaded.borrowed(),
                   .path = loaded.path(),
                   .passed_over = {loaded.passed_over().begin(), loaded.passed_over().end()}};
  size_t start = 0;
  for (const int64_t bytes : loaded.stage_bytes()) {
    found.stages.push_back(found.tracked.substr(std::exchange(start, start + bytes), bytes));
  }
  if (!found.stages.empty()) found.tracked = found.stages.front();
  return found;
}

absl::Status Model::Load() {
  SK_RETURN_IF_ERROR(state_->PostCommit({Commit::kLoad, Timing::kFinal}));
  SK_RETURN_IF_ERROR(state_->Concluded(state_->channel->AwaitAnswer()).status());
  return Synchronize();
}

absl::Status Model::Keep(const KeepOptions& options) {
  v1::Keep keep;
  if (options.replicas) keep.set_replicas(*options.replicas);
  keep.set_elastic(options.elastic);
  keep.set_joint(options.joint);
  keep.set_checkpoints(options.checkpoints);
  keep.set_models(options.models);
  keep.set_how_to_resume(options.how_to_resume);
  if (!options.rescue_directory.empty()) {
    SK_ASSIGN_OR_RETURN(*keep.mutable_rescue_directory(), WholePath(options.rescue_directory));
  }
  keep.set_unsupervised(state_->connection->unsupervised());
  keep.set_obstacle(state_->whole_job ? state_->connection->obstacle()
                                      : "its model is on a subgroup of the ranks");
  SK_RETURN_IF_ERROR(Flush());
  SK_RETURN_IF_ERROR(Synchronize());
  SK_RETURN_IF_ERROR(state_->channel->PostKeep(std::move(keep)));
  const auto answer = state_->channel->AwaitAnswer();
  if (answer.ok() && answer->kept().has_refusal()) return FromProto(answer->kept().refusal());
  return interrupted() ? absl::OkStatus() : answer.status();
}

void Model::SetResumable(bool resumable) { state_->resumable = resumable; }

bool Model::all_resumable() const { return state_->all_resumable; }

bool Model::inherited() const { return state_->inherited; }

bool Model::interrupted() const { return state_->machine().interrupted(); }

bool Model::kept() const { return state_->machine().kept(); }

TrainerState Model::trainer_state() const { return state_->machine().state(); }

Admission Model::Admit(Access access) const { return state_->machine().Admit(access); }

absl::Status Model::AwaitInterruption() { return state_->channel->AwaitInterruption(); }

absl::StatusOr<Resumption> Model::Resume(bool keep_edits) {
  SK_ASSIGN_OR_RETURN(Resumption resumption, Recover(keep_edits));
  Restore();
  return resumption;
}

void Model::Restore() { state_->channel->Restore(); }

void Model::State::CarryWeights(const Plan& old_plan, const TrainerArena& old_arena) const {
  for (int tensor = 0; tensor < plan.tensors(); ++tensor) {
    if (plan.placement(tensor).sharded) continue;
    const std::span<std::byte> bytes = BytesOf(tensor);
    std::memcpy(bytes.data(), old_arena.bytes().data() + old_plan.placement(tensor).offset,
                bytes.size());
  }
}

absl::StatusOr<Resumption> Model::Recover(bool keep_edits) {
  SK_RETURN_IF_ERROR(interrupted() ? absl::OkStatus() : state_->channel->failure());
  if (!state_->started || !state_->machine().may_resume()) {
    return Refused("only a kept model that has been interrupted or inherited can be resumed.");
  }
  const std::shared_ptr<TrainerArena> arena = state_->arena;
  const Plan plan = state_->plan;
  for (int failures = 0;; ++failures) {
    SK_ASSIGN_OR_RETURN(const v1::Resumed resumed, state_->channel->Resume(keep_edits));
    if (resumed.dismissed()) return Resumption{.dismissed = true};
    const v1::Opened& opened = resumed.opened();
    // Another fault may withdraw the new arena before this trainer has mapped it.
    constexpr int kMostFailures = 8;
    const absl::Status attached = state_->Attach(opened);
    if (!attached.ok() && failures < kMostFailures) continue;
    SK_RETURN_IF_ERROR(attached);
    state_->arena->ReleaseSpilled();
    state_->UpdatePlace(opened, resumed.generation());
    const bool moved = state_->arena != arena;
    // On a GPU the worker may have reused or freed the old memory.
    if (moved && failures == 0 && state_->channel->resumed_with_weights() &&
        plan.device() == DeviceKind::kCpu) {
      state_->CarryWeights(plan, *arena);
    }
    return Resumption{.steps = opened.steps(),
                      .tracked = state_->channel->received().Join(),
                      .borrowed = resumed.borrowed(),
                      .moved = moved,
                      .saved_steps = resumed.saved_steps()};
  }
}

}  // namespace shardkeep
