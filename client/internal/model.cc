#include "client/model.h"

#include <algorithm>

#include "client/internal/model_impl.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

v1::Range::Array ArrayOf(int array) {
  static_assert(v1::Range::ARRAY_MOMENT_0 + kMasterWeights == v1::Range::ARRAY_MASTERS);
  return static_cast<v1::Range::Array>(v1::Range::ARRAY_MOMENT_0 + array);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> Model::Open(std::shared_ptr<Connection> connection,
                                                   ModelSpec spec, const Arrangement& arrangement,
                                                   void* stream) {
  const auto& [group, dp_group, step_group, mesh_peers] = arrangement;
  const Connection::Place place = connection->place();
  const std::vector<int>& sharers = group.empty() ? step_group : group;
  SK_RETURN_IF_ERROR(CheckGroup(step_group, place.rank, place.world_size));
  SK_RETURN_IF_ERROR(CheckGroup(sharers, place.rank, place.world_size));
  spec.device = connection->device().info().kind;
  spec.shard_groups = std::max(static_cast<int>(dp_group.size()), 1);
  spec.reshard_channel = false;
  SK_ASSIGN_OR_RETURN(Plan plan, Plan::Make(spec, static_cast<int>(sharers.size())));
  v1::TrainerMessage request;
  v1::Open& open = *request.mutable_open();
  *open.mutable_spec() = ToProto(spec);
  open.mutable_group()->Add(step_group.begin(), step_group.end());
  open.mutable_ties()->mutable_shard_group()->Add(group.begin(), group.end());
  open.mutable_ties()->mutable_dp_group()->Add(dp_group.begin(), dp_group.end());
  open.mutable_ties()->mutable_mesh_peers()->Add(mesh_peers.begin(), mesh_peers.end());
  const bool whole_job = std::ssize(step_group) == place.world_size;
  connection->CountModels(1);
  auto state = std::make_unique<State>(
      State{std::move(connection), std::move(spec), whole_job, stream, std::move(plan)});
  for (const TensorSpec& tensor : state->spec.tensors) state->trainable.push_back(tensor.trainable);
  state->channel = std::make_unique<ModelChannel>(state->connection, state->plan);

  SK_ASSIGN_OR_RETURN(const auto answer, state->channel->Ask(std::move(request)));
  const v1::Opened& opened = answer.opened();
  state->inherited = opened.inherited();
  state->parts = std::max(opened.parts(), 1);
  if (opened.inherited()) state->UpdatePlace(opened, 0);
  if (const absl::Status attached = state->Attach(opened); !attached.ok()) {
    return state->channel->RootCause(attached);
  }
  return std::unique_ptr<Model>(new Model(std::move(state)));
}

absl::Status Model::State::Attach(const v1::Opened& opened) {
  SK_ASSIGN_OR_RETURN(
      Plan next, plan.members() == opened.members() ? plan : Plan::Make(spec, opened.members()));
  if (opened.plan_digest() != next.digest()) {
    return Refused("the trainer and its worker derive different plans. Run one release in both.");
  }
  if (!opened.arena_socket().empty() || opened.handoff_key() != 0) {
    SK_ASSIGN_OR_RETURN(arena, TrainerArena::Attach(connection, opened, stream));
  }
  plan = std::move(next);
  member = opened.member();
  channel->Attach(arena, ShardVersion{opened.version()});
  const int passes = scheduler ? scheduler->passes_in_last_step() : 0;
  scheduler = std::make_unique<GradientScheduler>(plan, trainable, arena->bytes().data(), *channel);
  scheduler->SetPassesInLastStep(passes);
  scheduler->SetNoSync(no_sync);
  scheduler->SetOverlap(overlap.reduce);
  shards = std::make_unique<ShardAccess>(plan, opened.member(), *channel, *arena);
  shards->fetches().SetPrefetch(prefetch);
  shards->fetches().SetStarted(started);
  ForgetMeasurements();
  used.reset();
  postponed.clear();
  return absl::OkStatus();
}

Model::Model(std::unique_ptr<State> state) : state_(std::move(state)) {}

Model::~Model() = default;

int Model::parts() const { return state_->parts; }

int Model::members() const { return state_->plan.members(); }

int Model::member() const { return state_->member; }

absl::StatusOr<std::span<std::byte>> Model::Weights(int tensor) {
  SK_RETURN_IF_ERROR(state_->CheckSharded(tensor, false));
  SK_ASSIGN_OR_RETURN(const auto buckets, Buckets(tensor));
  SK_RETURN_IF_ERROR(state_->channel->AwaitWeights(buckets.first, buckets.second));
  // The caller is about to write the initial weights, so back them with memory now.
  if (!state_->started) state_->arena->device().Commit(state_->BytesOf(tensor));
  return state_->BytesOf(tensor);
}

absl::StatusOr<std::span<std::byte>> Model::WeightsOnStream(int tensor) {
  return WeightsOnStream(tensor, state_->stream);
}

absl::StatusOr<std::span<std::byte>> Model::WeightsOnStream(int tensor, void* stream) {
  SK_RETURN_IF_ERROR(state_->CheckSharded(tensor, false));
  SK_ASSIGN_OR_RETURN(const auto buckets, Buckets(tensor));
  SK_RETURN_IF_ERROR(state_->channel->FollowWeights(
      buckets.first, buckets.second,
      stream == state_->stream ? std::nullopt : std::optional(stream)));
  return state_->BytesOf(tensor);
}

bool Model::WeightsAreWhole() { return state_->channel->WeightsAreWhole(); }

absl::StatusOr<std::pair<int, int>> Model::Buckets(int tensor) const {
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  const Placement& placement = state_->plan.placement(tensor);
  return std::pair(placement.first_bucket, placement.end_bucket);
}

std::shared_ptr<const void> Model::arena() const { return state_->arena; }

absl::Status Model::Start() {
  if (state_->started) return Refused("the model has been started already.");
  v1::TrainerMessage request;
  request.mutable_start()->set_steps(state_->earlier_steps);
  if (!state_->inherited) SK_RETURN_IF_ERROR(state_->channel->Ask(std::move(request)).status());
  state_->shards->fetches().SetStarted(state_->started = true);
  return absl::OkStatus();
}

void Model::Succeed(const Model& earlier) {
  state_->earlier_steps = std::max(state_->earlier_steps, earlier.committed_steps());
  state_->connection->CountModels(-1);
}

void Model::Withdraw(const absl::Status& cause) { state_->channel->Close(cause); }

absl::Status Model::Synchronize() {
  return state_->channel->AwaitWeights(0, state_->plan.bucket_count());
}

absl::Status Model::ShareBytes() {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(state_->scheduler->CatchUp());
  state_->ForgetMeasurements();  // The worker may reduce other members' passes meanwhile.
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
  return state_->AfterRead(state_->shards->ReadWeights(
      tensor, static_cast<std::byte*>(target), state_->started ? purpose : Purpose::kOther));
}

absl::StatusOr<std::vector<const std::byte*>> Model::LendWeights(std::span<const int> tensors,
                                                                 Purpose purpose) {
  for (const int tensor : tensors) SK_RETURN_IF_ERROR(state_->CheckSharded(tensor, true));
  SK_RETURN_IF_ERROR(state_->channel->AwaitStep());
  auto lent = state_->shards->LendWeights(tensors, state_->started ? purpose : Purpose::kOther);
  SK_RETURN_IF_ERROR(state_->AfterRead(lent.status()));
  return lent;
}

absl::Status Model::WriteWeights(int tensor, const void* values) {
  SK_RETURN_IF_ERROR(state_->CheckSharded(tensor, true));
  if (state_->awaits_resume()) return absl::OkStatus();
  if (state_->started) SK_RETURN_IF_ERROR(state_->CheckStarted());
  const auto* bytes = static_cast<const std::byte*>(values);
  return state_->started ? state_->shards->WriteWeights(tensor, bytes)
                         : state_->shards->Seed(tensor, bytes, /*masters=*/false);
}

void Model::SetPrefetch(bool prefetch) {
  state_->shards->fetches().SetPrefetch(state_->prefetch = prefetch);
}

absl::StatusOr<std::vector<TensorHistory>> Model::Histories() {
  return state_->shards->Histories();
}

absl::Status Model::ReadState(int tensor, int array, std::span<float> target) {
  SK_RETURN_IF_ERROR(state_->CheckArray(tensor, array, target.size()));
  return state_->AfterRead(
      state_->shards->Read(tensor, ArrayOf(array), 0, std::as_writable_bytes(target)));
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
  return state_->shards->Write(tensor, ArrayOf(array), std::as_bytes(values));
}

absl::Status Model::ReadStateBytes(int tensor, std::span<std::byte> target) {
  SK_RETURN_IF_ERROR(state_->CheckStateBytes(tensor, target.size()));
  return state_->AfterRead(state_->shards->Read(tensor, v1::Range::ARRAY_WEIGHTS, 0, target));
}

absl::Status Model::WriteStateBytes(int tensor, std::span<const std::byte> values) {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(state_->CheckStateBytes(tensor, values.size()));
  return state_->shards->Write(tensor, v1::Range::ARRAY_WEIGHTS, values);
}

absl::Status Model::TakeState(Model& earlier, std::span<const std::pair<int, int>> tensors) {
  SK_ASSIGN_OR_RETURN(const std::vector<TensorHistory> histories, earlier.Histories());
  for (const auto& [from, to] : tensors) {
    SK_RETURN_IF_ERROR(earlier.state_->CheckTensor(from));
    SK_RETURN_IF_ERROR(ResetState(to, histories[from]));
    const TensorSpec& source = earlier.state_->spec.tensors[from];
    const TensorSpec& target = state_->spec.tensors[to];
    const bool is_state = source.dtype == DType::kState && target.dtype == DType::kState;
    if (!is_state && StoredDifference(source, target)) {
      return Invalid("\"", target.name, "\" cannot take the state of another shape or dtype.");
    }
    std::vector<v1::Range::Array> arrays;
    if (is_state) arrays.push_back(v1::Range::ARRAY_WEIGHTS);
    if (IsHalf(target.dtype)) arrays.push_back(v1::Range::ARRAY_MASTERS);
    for (int moment = 0; moment < histories[from].moments; ++moment)
      arrays.push_back(ArrayOf(moment));
    for (const v1::Range::Array array : arrays) {
      SK_RETURN_IF_ERROR(
          state_->shards->Fill(to, array, [&, from = from](int64_t offset, auto values) {
            return earlier.state_->shards->Read(from, array, offset, values);
          }));
    }
  }
  return absl::OkStatus();
}

absl::Status Model::SetInitialMasters(int tensor, const float* values) {
  if (state_->started) return Refused("the model has been started already. Use WriteState.");
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  SK_RETURN_IF_ERROR(
      state_->CheckArray(tensor, kMasterWeights, state_->spec.tensors[tensor].elements()));
  if (state_->inherited) return absl::OkStatus();
  return state_->shards->Seed(tensor, reinterpret_cast<const std::byte*>(values), /*masters=*/true);
}

absl::Status Model::AddGradient(int tensor, Gradient gradient) {
  SK_RETURN_IF_ERROR(state_->CheckStarted());
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  const TensorSpec& spec = state_->spec.tensors[tensor];
  if (!IsFloat(spec.dtype) || !IsFloat(gradient.dtype)) {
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
  state_->ForgetMeasurements();
  state_->used.reset();
  return state_->AfterScheduling(state_->scheduler->Add(tensor, gradient));
}

absl::Status Model::EndBackward() { return state_->AfterScheduling(state_->scheduler->EndPass()); }

void Model::SetNoSync(bool no_sync) { state_->scheduler->SetNoSync(state_->no_sync = no_sync); }

absl::Status Model::SetTrainable(int tensor, bool trainable) {
  SK_RETURN_IF_ERROR(state_->CheckTensor(tensor));
  const bool has_gradients = IsFloat(state_->spec.tensors[tensor].dtype);
  state_->trainable[tensor] = trainable && has_gradients;
  state_->scheduler->SetTrainable(tensor, state_->trainable[tensor]);
  return absl::OkStatus();
}

void Model::SetOverlap(Overlap overlap) {
  state_->scheduler->SetOverlap(overlap.reduce);
  state_->overlap = overlap;
}

}  // namespace shardkeep
