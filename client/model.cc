#include "client/model.h"

#include <algorithm>
#include <cmath>

#include "client/gradient_scheduler.h"
#include "client/model_channel.h"
#include "client/shard_access.h"
#include "common/limits.h"
#include "common/wire.h"

namespace shardkeep {
namespace {

v1::Edit EditOf(v1::Edit::Kind kind) {
  v1::Edit edit;
  edit.set_kind(kind);
  return edit;
}

}  // namespace

struct Model::State {
  absl::Status CheckTensor(int tensor) const {
    return CheckIndex("the tensor's index", tensor, manifest.size());
  }

  absl::Status CheckSharded(int tensor, bool wanted) const {
    SK_RETURN_IF_ERROR(CheckTensor(tensor));
    if (plan.placement(tensor).sharded == wanted) return absl::OkStatus();
    return Refused("\"", manifest[tensor].name,
                   wanted ? "\" is not sharded. Use Weights."
                          : "\" is sharded. Use ReadWeights and WriteWeights.");
  }

  absl::Status CheckArray(int tensor, int array, size_t size) const {
    SK_RETURN_IF_ERROR(CheckTensor(tensor));
    const TensorSpec& spec = manifest[tensor];
    if (spec.dtype == DType::kByte || (array == kMasterWeights && spec.dtype == DType::kFloat32)) {
      return Invalid("\"", spec.name, "\" is of ", NameOf(spec.dtype), ", and has no such state.");
    }
    SK_RETURN_IF_ERROR(CheckRange("the array", array, kMasterWeights, kMaxMoments - 1));
    return CheckRange("the number of values", static_cast<int64_t>(size), spec.elements(),
                      spec.elements());
  }

  std::span<std::byte> BytesOf(int tensor) const {
    const TensorSpec& spec = manifest[tensor];
    return arena->bytes().subspan(plan.placement(tensor).offset,
                                  spec.elements() * SizeOf(spec.dtype));
  }

  absl::Status CheckStarted() const {
    return started ? absl::OkStatus() : Refused("call Start before training.");
  }

  // Passes on what only this call can tell. The model's failure is kept for a later call, so that
  // a last backward pass that nobody waits for does no harm.
  absl::Status AfterScheduling(const absl::Status& status) {
    if (channel->failure().ok()) return status;
    scheduler->Abandon();
    return absl::OkStatus();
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

  absl::Status Measure() {
    SK_RETURN_IF_ERROR(CheckStarted());
    SK_RETURN_IF_ERROR(scheduler->Flush());
    v1::TrainerMessage request;
    request.mutable_measure();
    SK_ASSIGN_OR_RETURN(const auto answer, channel->Ask(std::move(request)));
    norms.assign(answer.norms().norms().begin(), answer.norms().norms().end());
    used.emplace(answer.norms().used().begin(), answer.norms().used().end());
    return absl::OkStatus();
  }

  Manifest manifest;
  Plan plan;
  std::unique_ptr<ModelChannel> channel = nullptr;
  std::shared_ptr<TrainerArena> arena = nullptr;
  std::unique_ptr<GradientScheduler> scheduler = nullptr;
  std::unique_ptr<ShardAccess> shards = nullptr;
  bool started = false;
  bool broadcast_overlap = true;
  std::vector<double> norms = {};  // Empty unless known.
  std::optional<std::vector<int>> used = std::nullopt;
  int64_t committed_steps = 0;
};

absl::StatusOr<std::unique_ptr<Model>> Model::Open(std::shared_ptr<Connection> connection,
                                                   ModelSpec spec, const std::vector<int>& group,
                                                   void* stream) {
  spec.device = connection->device().info().kind;
  SK_RETURN_IF_ERROR(
      CheckGroup(group, connection->worker().rank(), connection->worker().world_size()));
  SK_ASSIGN_OR_RETURN(Plan plan, Plan::Make(spec, static_cast<int>(group.size())));
  auto state = std::make_unique<State>(State{spec.tensors, std::move(plan)});
  state->channel = std::make_unique<ModelChannel>(connection, state->plan);
  const auto member =
      static_cast<int>(std::ranges::find(group, connection->worker().rank()) - group.begin());

  v1::TrainerMessage request;
  *request.mutable_open()->mutable_spec() = ToProto(spec);
  request.mutable_open()->mutable_group()->Add(group.begin(), group.end());
  SK_ASSIGN_OR_RETURN(const auto answer, state->channel->Ask(std::move(request)));
  if (answer.opened().plan_digest() != state->plan.digest()) {
    return Refused("the trainer derives another plan than its worker. Run one release in both.");
  }
  SK_ASSIGN_OR_RETURN(state->arena, TrainerArena::Attach(std::move(connection), answer.opened(),
                                                         state->plan.arena_bytes(), stream));
  state->channel->Attach(state->arena);

  std::vector<bool> trainable;
  trainable.reserve(spec.tensors.size());
  for (const TensorSpec& tensor : spec.tensors) trainable.push_back(tensor.trainable);
  state->scheduler = std::make_unique<GradientScheduler>(
      state->plan, std::move(trainable), state->arena->bytes().data(), *state->channel);
  state->shards =
      std::make_unique<ShardAccess>(state->plan, member, *state->channel, *state->arena);
  return std::unique_ptr<Model>(new Model(std::move(state)));
}

Model::Model(std::unique_ptr<State> state) : state_(std::move(state)) {}

Model::~Model() = default;

absl::StatusOr<std::span<std::byte>> Model::Weights(int tensor) {
  SK_RETURN_IF_ERROR(state_->CheckSharded(tensor, false));
  SK_ASSIGN_OR_RETURN(const auto buckets, Buckets(tensor));
  SK_RETURN_IF_ERROR(state_->channel->AwaitWeights(buckets.first, buckets.second));
  // They are about to be written for the first time.
  if (!state_->started) state_->arena->device().Commit(state_->BytesOf(tensor));
  return state_->BytesOf(tensor);
}

absl::StatusOr<std::span<std::byte>> Model::WeightsOnStream(int tensor) {
  SK_RETURN_IF_ERROR(state_->CheckSharded(tensor, false));
  SK_ASSIGN_OR_RETURN(const auto buckets, Buckets(tensor));
  SK_RETURN_IF_ERROR(state_->channel->FollowWeights(buckets.first, buckets.second));
  return state_->BytesOf(tensor);
}

absl::StatusOr<std::pair<int, int>> Model::Buckets(int tensor) const {
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  const Placement& placement = state_->plan.placement(tensor);
  return std::pair(placement.first_bucket, placement.end_bucket);
}

std::shared_ptr<const void> Model::arena() const { return state_->arena; }

absl::Status Model::Start() {
  if (state_->started) return Refused("the model has been started already.");
  v1::TrainerMessage request;
  request.mutable_start();
  SK_RETURN_IF_ERROR(state_->channel->Ask(std::move(request)).status());
  state_->started = true;
  return absl::OkStatus();
}

absl::Status Model::Synchronize() {
  return state_->channel->AwaitWeights(0, state_->plan.bucket_count());
}

absl::Status Model::ShareBytes() {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(state_->scheduler->CatchUp());
  state_->norms.clear();  // Other members' passes may be joined meanwhile.
  v1::TrainerMessage request;
  request.mutable_share_bytes();
  return state_->channel->Ask(std::move(request)).status();
}

absl::StatusOr<bool> Model::IsSharded(int tensor) const {
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  return state_->plan.placement(tensor).sharded;
}

absl::Status Model::ReadWeights(int tensor, void* target, Purpose purpose) {
  SK_RETURN_IF_ERROR(state_->CheckSharded(tensor, true));
  SK_RETURN_IF_ERROR(state_->channel->AwaitStep());
  return state_->shards->ReadWeights(tensor, static_cast<std::byte*>(target),
                                     state_->started ? purpose : Purpose::kOther);
}

absl::Status Model::WriteWeights(int tensor, const void* values) {
  SK_RETURN_IF_ERROR(state_->CheckSharded(tensor, true));
  const auto* bytes = static_cast<const std::byte*>(values);
  return state_->started ? state_->shards->WriteWeights(tensor, bytes)
                         : state_->shards->Seed(tensor, bytes, /*masters=*/false);
}

void Model::SetPrefetch(bool prefetch) { state_->shards->fetches().SetPrefetch(prefetch); }

absl::StatusOr<std::vector<TensorHistory>> Model::Histories() {
  return state_->shards->Histories();
}

absl::Status Model::ReadState(int tensor, int array, std::span<float> target) {
  SK_RETURN_IF_ERROR(state_->CheckArray(tensor, array, target.size()));
  return state_->shards->ReadState(tensor, array, target);
}

absl::Status Model::ResetState(int tensor, const TensorHistory& history, bool on_all_members) {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  SK_RETURN_IF_ERROR(CheckRange("the number of updates", history.updates, 0, kMaxElements));
  SK_RETURN_IF_ERROR(CheckRange("the number of moments", history.moments, 0, kMaxMoments));
  state_->shards->ResetState(tensor, history, on_all_members);
  return absl::OkStatus();
}

absl::Status Model::WriteState(int tensor, int array, std::span<const float> values) {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(state_->CheckArray(tensor, array, values.size()));
  state_->shards->WriteState(tensor, array, values);
  return absl::OkStatus();
}

absl::Status Model::SetInitialMasters(int tensor, const float* values) {
  if (state_->started) return Refused("the model has been started already. Use WriteState.");
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  SK_RETURN_IF_ERROR(
      state_->CheckArray(tensor, kMasterWeights, state_->manifest[tensor].elements()));
  return state_->shards->Seed(tensor, reinterpret_cast<const std::byte*>(values), /*masters=*/true);
}

absl::Status Model::AddGradient(int tensor, Gradient gradient) {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  const TensorSpec& spec = state_->manifest[tensor];
  if (spec.dtype == DType::kByte || gradient.dtype == DType::kByte) {
    return Invalid("\"", spec.name, "\" and its gradient must be of floating-point types.");
  }
  if (spec.elements() == 0 || !state_->channel->failure().ok()) return absl::OkStatus();
  if (gradient.data == nullptr) return Invalid("the gradient of \"", spec.name, "\" is null.");
  if (!gradient.owner) {
    if (state_->plan.device() != DeviceKind::kCpu) {
      return Invalid("the gradient of \"", spec.name, "\" needs an owner, as it is on a GPU.");
    }
    const auto* bytes = static_cast<const std::byte*>(gradient.data);
    auto copy = std::make_shared<std::vector<std::byte>>(
        bytes, bytes + spec.elements() * SizeOf(gradient.dtype));
    gradient.data = copy->data();
    gradient.owner = std::move(copy);
  }
  state_->norms.clear();
  state_->used.reset();
  return state_->AfterScheduling(state_->scheduler->Add(tensor, gradient));
}

absl::Status Model::EndBackward() { return state_->AfterScheduling(state_->scheduler->EndPass()); }

void Model::SetNoSync(bool no_sync) { state_->scheduler->SetNoSync(no_sync); }

absl::Status Model::SetTrainable(int tensor, bool trainable) {
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  const bool has_gradients = state_->manifest[tensor].dtype != DType::kByte;
  state_->scheduler->SetTrainable(tensor, trainable && has_gradients);
  return absl::OkStatus();
}

void Model::SetOverlap(Overlap overlap) {
  state_->scheduler->SetOverlap(overlap.reduce);
  state_->broadcast_overlap = overlap.broadcast;
}

absl::StatusOr<std::vector<int>> Model::TensorsWithGradients() {
  if (!state_->used) SK_RETURN_IF_ERROR(state_->Measure());
  return *state_->used;
}

absl::StatusOr<double> Model::GradientNorm(std::span<const int> tensors) {
  if (state_->norms.empty()) SK_RETURN_IF_ERROR(state_->Measure());
  double squares = 0;
  for (const int tensor : tensors) {
    SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
    squares += state_->norms[tensor] * state_->norms[tensor];
  }
  return std::sqrt(squares);
}

absl::StatusOr<double> Model::ClipGradientNorm(std::span<const int> tensors, double max_norm) {
  if (!(max_norm >= 0)) return Invalid("max_norm is ", max_norm, ", but must not be negative.");
  SK_ASSIGN_OR_RETURN(const double norm, GradientNorm(tensors));
  const double factor = max_norm / (norm + 1e-6);  // As in PyTorch.
  if (factor < 1) SK_RETURN_IF_ERROR(ScaleGradients(tensors, factor));
  return norm;
}

absl::Status Model::ScaleGradients(std::span<const int> tensors, double factor) {
  if (factor == 1) return absl::OkStatus();
  v1::Edit edit = EditOf(v1::Edit::KIND_SCALE);
  edit.set_factor(factor);
  return state_->Edit(std::move(edit), tensors);
}

absl::Status Model::ClampGradients(std::span<const int> tensors, double low, double high) {
  v1::Edit edit = EditOf(v1::Edit::KIND_CLAMP);
  edit.set_low(low);
  edit.set_high(high);
  return state_->Edit(std::move(edit), tensors);
}

absl::Status Model::ZeroGradients(std::span<const int> tensors) {
  return state_->Edit(EditOf(v1::Edit::KIND_ZERO), tensors);
}

absl::Status Model::DropGradients(std::span<const int> tensors) {
  return state_->Edit(EditOf(v1::Edit::KIND_DROP), tensors);
}

absl::StatusOr<StepOutcome> Model::Step(std::span<const ParameterGroup> groups) {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(state_->scheduler->Flush());
  v1::TrainerMessage request;
  v1::Step& step = *request.mutable_step();
  for (const ParameterGroup& group : groups) {
    v1::ParameterGroup& out = *step.add_groups();
    out.set_optimizer(group.optimizer);
    out.mutable_options()->insert(group.options.begin(), group.options.end());
    out.mutable_tensors()->Add(group.tensors.begin(), group.tensors.end());
  }
  const std::vector<int> observed = state_->scheduler->EndStep();
  step.mutable_observed_order()->Add(observed.begin(), observed.end());
  state_->norms.clear();
  state_->shards->fetches().EndStep();

  SK_ASSIGN_OR_RETURN(const auto answer, state_->channel->Ask(std::move(request)));
  const v1::Stepped& stepped = answer.stepped();
  state_->used.emplace(stepped.used().begin(), stepped.used().end());
  if (!stepped.order().empty()) {
    state_->scheduler->SetOrder({stepped.order().begin(), stepped.order().end()});
  }
  if (stepped.has_refusal()) return FromProto(stepped.refusal());
  ++state_->committed_steps;
  if (!state_->broadcast_overlap) SK_RETURN_IF_ERROR(Synchronize());
  return stepped.skipped() ? StepOutcome::kSkipped : StepOutcome::kCommitted;
}

int64_t Model::committed_steps() const { return state_->committed_steps; }

}  // namespace shardkeep
