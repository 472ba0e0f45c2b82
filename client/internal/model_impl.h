// The private state of a Model, which the sources of its methods share.
#pragma once

#include <cmath>

#include "client/internal/model_channel.h"
#include "client/internal/shard_access.h"
#include "client/model.h"
#include "common/base/limits.h"
#include "common/sharding/route.h"

namespace shardkeep {

inline v1::ParameterGroup ToProto(const ParameterGroup& group) {
  v1::ParameterGroup wire;
  wire.set_optimizer(group.optimizer);
  wire.mutable_options()->insert(group.options.begin(), group.options.end());
  wire.mutable_tensors()->Add(group.tensors.begin(), group.tensors.end());
  return wire;
}

struct Model::State {
  const TrainerMachine& machine() const { return channel->machine(); }
  bool awaits_resume() const { return machine().state() == TrainerState::kCatchingUp; }

  absl::Status CheckTensor(int tensor) const {
    return CheckIndex("the tensor's index", tensor, spec.tensors.size());
  }

  absl::Status CheckFloat(int tensor) const {
    SK_RETURN_IF_ERROR(CheckTensor(tensor));
    if (IsFloat(spec.tensors[tensor].dtype)) return absl::OkStatus();
    return Invalid("\"", spec.tensors[tensor].name, "\" is of bytes, and is not trained.");
  }

  absl::Status CheckStateBytes(int tensor, size_t size) const {
    SK_RETURN_IF_ERROR(CheckTensor(tensor));
    const TensorSpec& own = spec.tensors[tensor];
    if (own.dtype != DType::kState) return Invalid("\"", own.name, "\" is not a tensor of state.");
    return CheckRange("the number of bytes", static_cast<int64_t>(size), own.elements(),
                      own.elements());
  }

  absl::Status CheckSharded(int tensor, bool wanted) const {
    SK_RETURN_IF_ERROR(CheckTensor(tensor));
    if (spec.tensors[tensor].dtype == DType::kState) {
      return Refused("\"", spec.tensors[tensor].name, "\" is state. Use ReadStateBytes.");
    }
    if (plan.placement(tensor).sharded == wanted) return absl::OkStatus();
    return Refused("\"", spec.tensors[tensor].name,
                   wanted ? "\" is not sharded. Use Weights."
                          : "\" is sharded. Use ReadWeights and WriteWeights.");
  }

  absl::Status CheckArray(int tensor, int array, size_t size) const {
    SK_RETURN_IF_ERROR(CheckTensor(tensor));
    const TensorSpec& own = spec.tensors[tensor];
    if (!IsFloat(own.dtype) || (array == kMasterWeights && own.dtype == DType::kFloat32)) {
      return Invalid("\"", own.name, "\" is of ", NameOf(own.dtype), ", and has no such state.");
    }
    SK_RETURN_IF_ERROR(CheckRange("the array", array, kMasterWeights, kMaxMoments - 1));
    return CheckRange("the number of values", static_cast<int64_t>(size), own.elements(),
                      own.elements());
  }

  std::span<std::byte> BytesOf(int tensor) const {
    const TensorSpec& own = spec.tensors[tensor];
    return arena->bytes().subspan(plan.placement(tensor).offset,
                                  own.elements() * SizeOf(own.dtype));
  }

  absl::Status CheckStarted() const {
    if (machine().deferred()) return Refused("call FinishStep first.");
    if (started && !awaits_resume()) return absl::OkStatus();
    return Refused(started ? "call Resume" : "call Start", " before training.");
  }

  // Filters the result of a call to the gradient scheduler. A failure of the model is left for a
  // later call to report, so that a last backward pass whose result nobody needs does not fail.
  absl::Status AfterScheduling(const absl::Status& status) {
    if (channel->failure().ok()) return status;
    scheduler->Abandon();
    return absl::IsCancelled(status) ? status : absl::OkStatus();
  }

  absl::Status Edit(v1::Edit edit, std::span<const int> tensors) {
    for (const int tensor : tensors) SK_RETURN_IF_ERROR(CheckTensor(tensor));
    edit.mutable_tensors()->Add(tensors.begin(), tensors.end());
    const bool clears = edit.kind() == v1::Edit::KIND_DROP || edit.kind() == v1::Edit::KIND_ZERO;
    if (clears && machine().deferred()) {
      postponed.push_back(std::move(edit));
      return absl::OkStatus();
    }
    SK_RETURN_IF_ERROR(CheckStarted());
    SK_RETURN_IF_ERROR(AfterScheduling(scheduler->Settle()));
    channel->Edit(edit);
    const bool disowns = edit.kind() == v1::Edit::KIND_DISOWN;
    if (clears || disowns) scheduler->contributions().NoteCleared(tensors);
    if (edit.kind() == v1::Edit::KIND_DROP || disowns || edit.create()) used.reset();
    statistics.clear();
    // After a scaling, known norms can be updated without asking the group again.
    if (edit.kind() != v1::Edit::KIND_SCALE) norms.clear();
    if (norms.empty()) return absl::OkStatus();
    for (const int tensor : tensors) norms[tensor] *= std::abs(edit.factor());
    return absl::OkStatus();
  }

  void ForgetMeasurements() {
    norms.clear();
    statistics.clear();
  }

  absl::Status SettleGradients() const {
    SK_RETURN_IF_ERROR(CheckStarted());
    return scheduler->Settle();
  }

  absl::StatusOr<v1::WorkerMessage> AskAboutGradients(v1::TrainerMessage request) const {
    SK_RETURN_IF_ERROR(SettleGradients());
    return channel->Ask(std::move(request));
  }

  // Asks the worker for `norms` and `used`. With REACH_JOINT it returns the joint norm of `chosen`.
  absl::StatusOr<double> Measure(v1::Measure::Reach reach, std::span<const int> chosen = {}) {
    v1::TrainerMessage request;
    request.mutable_measure()->set_reach(reach);
    request.mutable_measure()->mutable_tensors()->Add(chosen.begin(), chosen.end());
    SK_ASSIGN_OR_RETURN(const auto answer, AskAboutGradients(std::move(request)));
    used.emplace(answer.norms().used().begin(), answer.norms().used().end());
    if (parts == 1 || reach != v1::Measure::REACH_PART) {
      norms.assign(answer.norms().norms().begin(), answer.norms().norms().end());
      overflow = answer.norms().overflow();
    }
    return answer.norms().joint_norm();
  }

  // Updates the session's rank and size. Only a model with a single shard group can change them.
  void UpdatePlace(const v1::Opened& opened, uint64_t generation) const {
    Connection::Place place = connection->place();
    if (parts == 1 && spec.shard_groups == 1) place = {opened.member(), opened.members()};
    place.generation = generation;
    connection->SetPlace(place);
  }

  // Rebuilds the plan and the schedulers from the worker's answer, and maps any new arena.
  absl::Status Attach(const v1::Opened& opened);
  // Sends the rounds that carry the moves. `route` has what the first one says beside its legs.
  absl::Status Route(std::span<const Move> moves, v1::Route route);
  // Ends the backward passes of a step, and returns the request that commits it.
  absl::StatusOr<v1::Step> EndPasses(std::span<const ParameterGroup> groups);
  absl::Status PostCommit(TrainerMachine::Step event, v1::Step step = {});
  // Copies the weights from the arena that they have moved out of, with the trainer's edits.
  void CarryWeights(const Plan& old_plan, const TrainerArena& old_arena) const;
  // A read from a lost peer fails before the worker reports the interruption. For a kept model this
  // waits for that report, so that the caller can resume.
  absl::Status AfterRead(absl::Status status) const;
  absl::StatusOr<StepOutcome> Concluded(const absl::StatusOr<v1::WorkerMessage>& answer);

  const std::shared_ptr<Connection> connection;
  const ModelSpec spec;
  const bool whole_job;
  void* const stream;
  Plan plan;
  std::unique_ptr<ModelChannel> channel = nullptr;
  std::shared_ptr<TrainerArena> arena = nullptr;
  std::unique_ptr<GradientScheduler> scheduler = nullptr;
  std::unique_ptr<ShardAccess> shards = nullptr;
  int parts = 1;
  int member = 0;
  std::optional<int64_t> next_steps;  // From SetCommittedSteps.
  int64_t earlier_steps = 0;          // Those of the model that this one succeeds.
  StepNotes notes = {};
  bool started = false;
  bool inherited = false;
  // The trainer's settings, which are applied again when Attach rebuilds the schedulers.
  std::vector<bool> trainable = {};
  Overlap overlap = {};
  bool no_sync = false;
  bool prefetch = true;
  bool resumable = false;
  bool all_resumable = false;
  std::vector<v1::Edit> postponed = {};  // They clear gradients once the deferred step is over.
  uint64_t saves = 0;
  std::vector<double> norms = {};  // By tensor, or empty if they are not known.
  bool overflow = false;           // Whether some part had overflowed when `norms` were measured.
  std::map<Statistic, std::vector<double>> statistics = {};  // Those that are known, by tensor.
  std::optional<std::vector<int>> used = std::nullopt;
};

}  // namespace shardkeep
