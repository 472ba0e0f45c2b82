// Private to model.cc and model_commits.cc.
#pragma once

#include <cmath>

#include "client/internal/model_channel.h"
#include "client/internal/shard_access.h"
#include "client/model.h"
#include "common/base/limits.h"

namespace shardkeep {

struct Model::State {
  absl::Status CheckTensor(int tensor) const {
    return CheckIndex("the tensor's index", tensor, spec.tensors.size());
  }

  absl::Status CheckSharded(int tensor, bool wanted) const {
    SK_RETURN_IF_ERROR(CheckTensor(tensor));
    if (plan.placement(tensor).sharded == wanted) return absl::OkStatus();
    return Refused("\"", spec.tensors[tensor].name,
                   wanted ? "\" is not sharded. Use Weights."
                          : "\" is sharded. Use ReadWeights and WriteWeights.");
  }

  absl::Status CheckArray(int tensor, int array, size_t size) const {
    SK_RETURN_IF_ERROR(CheckTensor(tensor));
    const TensorSpec& own = spec.tensors[tensor];
    if (own.dtype == DType::kByte || (array == kMasterWeights && own.dtype == DType::kFloat32)) {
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
    if (channel->deferred()) return Refused("call FinishStep first.");
    if (started && !awaits_resume) return absl::OkStatus();
    return Refused(started ? "call Resume" : "call Start", " before training.");
  }

  // Passes on what only this call can tell. The model's failure is kept for a later call, so that
  // a last backward pass that nobody waits for does no harm.
  absl::Status AfterScheduling(const absl::Status& status) {
    if (channel->failure().ok()) return status;
    scheduler->Abandon();
    return absl::IsCancelled(status) ? status : absl::OkStatus();
  }

  absl::Status Edit(v1::Edit edit, std::span<const int> tensors) {
    SK_RETURN_IF_ERROR(CheckStarted());
    for (const int tensor : tensors) SK_RETURN_IF_ERROR(CheckTensor(tensor));
    SK_RETURN_IF_ERROR(AfterScheduling(scheduler->Flush()));
    edit.mutable_tensors()->Add(tensors.begin(), tensors.end());
    channel->Edit(edit);
    if (edit.kind() == v1::Edit::KIND_DROP) used.reset();
    // Known norms follow a scaling without another word with the group.
    if (edit.kind() != v1::Edit::KIND_SCALE) norms.clear();
    if (norms.empty()) return absl::OkStatus();
    for (const int tensor : tensors) norms[tensor] *= std::abs(edit.factor());
    return absl::OkStatus();
  }

  // Returns the joint norm, if that is asked for.
  absl::StatusOr<double> Measure(v1::Measure::Reach reach, std::span<const int> chosen = {}) {
    SK_RETURN_IF_ERROR(CheckStarted());
    SK_RETURN_IF_ERROR(scheduler->Flush());
    v1::TrainerMessage request;
    request.mutable_measure()->set_reach(reach);
    request.mutable_measure()->mutable_tensors()->Add(chosen.begin(), chosen.end());
    SK_ASSIGN_OR_RETURN(const auto answer, channel->Ask(std::move(request)));
    used.emplace(answer.norms().used().begin(), answer.norms().used().end());
    if (parts == 1 || reach != v1::Measure::REACH_PART) {
      norms.assign(answer.norms().norms().begin(), answer.norms().norms().end());
      overflow = answer.norms().overflow();
    }
    return answer.norms().joint_norm();
  }

  // Only a model that is one shard group can have changed the job's size.
  void TakePlace(const v1::Opened& opened, uint64_t generation) const {
    Connection::Place place = connection->place();
    if (parts == 1 && spec.shard_groups == 1) place = {opened.member(), opened.members()};
    place.generation = generation;
    connection->SetPlace(place);
  }

  // Follows what the worker says of the model, with a new arena if it names one.
  absl::Status Attach(const v1::Opened& opened);
  absl::Status PostCommit(v1::Step step, std::span<const ParameterGroup> groups = {});
  // A read from a lost peer fails before the generation ends. This waits for that end.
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
  bool started = false;
  bool inherited = false;
  bool awaits_resume = false;
  bool kept = false;
  bool stepped_since_resume = false;
  // The member's choices, which outlast the schedulers.
  std::vector<bool> trainable = {};
  Overlap overlap = {};
  bool no_sync = false;
  bool prefetch = true;
  bool resumable = false;
  v1::Stepped last_commit = {};
  uint64_t saves = 0;
  std::vector<double> norms = {};  // Empty unless known.
  bool overflow = false;           // In any part, when those were measured.
  std::optional<std::vector<int>> used = std::nullopt;
  int64_t committed_steps = 0;
};

}  // namespace shardkeep
