#include "worker/state/updater.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/base/limits.h"

namespace shardkeep {
namespace {

absl::Status CheckMembership(const v1::Step& step, int tensors) {
  std::vector<bool> taken(tensors);
  for (const v1::ParameterGroup& group : step.groups()) {
    for (const int tensor : group.tensors()) {
      SK_RETURN_IF_ERROR(CheckIndex("a tensor in a parameter group", tensor, tensors));
      if (taken[tensor]) {
        return Invalid("tensor ", tensor, " is listed twice. Put it in one parameter group, once.");
      }
      taken[tensor] = true;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Updater>> Updater::Create(ShardStore& store, Device& device,
                                                         StageTimer timer, Stage stage) {
  std::unique_ptr<Updater> updater(new Updater(store, timer, stage));
  const Plan& plan = store.plan();
  if (store.on_host() || plan.offloaded()) updater->host_.emplace();
  if (store.on_host()) {
    updater->pipes_.push_back({nullptr, std::make_unique<CpuStream>()});
  } else if (!plan.offloaded()) {
    updater->pipes_.push_back({nullptr, device.NewStream()});
  } else {
    const int64_t bytes = 2 * plan.largest_slice() * int64_t{sizeof(float)};
    for (int turn = 0; turn < 2; ++turn) {
      SK_ASSIGN_OR_RETURN(auto staging, device.AllocateStaging(bytes));
      updater->pipes_.push_back({std::move(staging), device.NewStream()});
    }
  }
  return updater;
}

absl::StatusOr<Updater::Prepared> Updater::Prepare(const v1::Step& step, SyncHeader& totals) {
  const Plan& plan = store_.plan();
  SK_RETURN_IF_ERROR(CheckMembership(step, plan.tensors()));
  Prepared prepared;
  prepared.tensors.resize(plan.tensors());
  for (int i = 0; i < step.groups_size(); ++i) {
    SK_RETURN_IF_ERROR(WithContext(absl::StrCat("parameter group ", i),
                                   PrepareGroup(step.groups(i), totals, prepared)));
  }

  std::vector<int> moments(plan.bucket_count());
  std::vector<bool> listed(plan.bucket_count());
  for (int tensor = 0; tensor < plan.tensors(); ++tensor) {
    const auto& entry = prepared.tensors[tensor];
    if (!entry) continue;
    const Placement& placement = plan.placement(tensor);
    for (int bucket = placement.first_bucket; bucket < placement.end_bucket; ++bucket) {
      const DType dtype = plan.buckets()[bucket].dtype;
      if (IsFloat(dtype)) {
        SK_RETURN_IF_ERROR(store_.EnsureGradient(bucket));
      } else if (entry->rule || dtype != DType::kState) {
        return Invalid("tensor ", tensor, " is of bytes, and cannot be updated.");
      }
      if (entry->rule) moments[bucket] = std::max(moments[bucket], MomentsOf(*entry->rule));
      if (!listed[bucket]) prepared.buckets.push_back(bucket);
      listed[bucket] = true;
    }
  }
  SK_RETURN_IF_ERROR(store_.EnsureOptimizerState(moments));
  return prepared;
}

absl::Status Updater::PrepareGroup(const v1::ParameterGroup& group, SyncHeader& totals,
                                   Prepared& prepared) {
  if (group.optimizer() == kInTrainers) {
    for (const int index : group.tensors())
      prepared.tensors[index] = {std::nullopt, &group.optimizer()};
    prepared.finite = prepared.finite && !group.options().contains(kOverflowOption);
    return absl::OkStatus();
  }
  const Options options({group.options().begin(), group.options().end()});
  SK_RETURN_IF_ERROR(MakeRule(group.optimizer(), options, History()).status());
  std::map<std::pair<int64_t, int>, Rule> rules;  // Most tensors have the same history.
  for (const int index : group.tensors()) {
    if (totals.users(index) == 0) continue;
    const ShardStore::Past& tensor = store_.tensor(index).next();
    if (!tensor.optimizer.empty() && tensor.optimizer != group.optimizer()) {
      return Refused("tensor ", index, " has state from ", tensor.optimizer, ", which ",
                     group.optimizer(), " cannot use. Keep a tensor with one optimizer.");
    }
    const std::pair key(tensor.history.updates, tensor.history.moments);
    if (!rules.contains(key)) {
      rules.emplace(key, *MakeRule(group.optimizer(), options, tensor.history));
    }
    prepared.tensors[index] = {rules.at(key), &group.optimizer()};
    prepared.finite = prepared.finite && std::isfinite(totals.squares(index));
  }
  return absl::OkStatus();
}

std::vector<UpdateTask> Updater::TasksFor(const Prepared& prepared, int bucket,
                                          const float* gradient, std::byte* weights) const {
  const DType dtype = store_.plan().buckets()[bucket].dtype;
  const ShardStore::Slice& slice = store_.slice(bucket);
  std::vector<UpdateTask> tasks;
  for (const ShardStore::OwnedPiece& piece : slice.pieces) {
    const auto& entry = prepared.tensors[piece.tensor];
    if (!entry || !entry->rule) continue;
    const auto within = [&](const std::unique_ptr<Buffer>& buffer) {
      return buffer ? buffer->as<float>() + piece.offset : nullptr;
    };
    UpdateTask task{
        .rule = *entry->rule,
        .count = piece.count,
        .gradient = gradient + piece.offset,
        .gradient_scale = static_cast<float>(store_.scale(piece) / store_.plan().trainers()),
        .dtype = dtype,
        .weights = weights + piece.offset * SizeOf(dtype),
        .master = within(slice.master),
        .moments = {}};
    std::transform(slice.moments.begin(), slice.moments.end(), task.moments.begin(), within);
    tasks.push_back(task);
  }
  return tasks;
}

void Updater::AdoptResults(const Prepared& prepared, int bucket) {
  const DType dtype = store_.plan().buckets()[bucket].dtype;
  const ShardStore::Slice& slice = store_.slice(bucket);
  const int64_t width = IsHalf(dtype) ? SizeOf(DType::kFloat32) : SizeOf(dtype);
  Stream& stream = *PipeOf(bucket).stream;
  std::vector<CastTask> casts;
  for (const ShardStore::OwnedPiece& piece : slice.pieces) {
    const auto& entry = prepared.tensors[piece.tensor];
    if (!entry || entry->rule) continue;
    std::byte* const weights = store_.SliceWeights(bucket) + piece.offset * SizeOf(dtype);
    std::byte* const home =
        IsHalf(dtype) ? slice.master->as<std::byte>() + piece.offset * width : weights;
    // A model that is not kept has received them at their home.
    if (slice.staged) {
      stream.Copy(slice.staged->bytes().subspan(piece.offset * width, piece.count * width), home);
    }
    if (IsHalf(dtype)) casts.push_back({home, piece.count, weights, dtype});
  }
  if (!casts.empty()) stream.Cast(std::move(casts));
}

std::shared_ptr<Event> Updater::Update(const Prepared& prepared, int bucket) {
  const Bucket& layout = store_.plan().buckets()[bucket];
  AdoptResults(prepared, bucket);
  if (!IsFloat(layout.dtype)) return Publish(bucket);
  const Buffer& gradient = *store_.slice(bucket).gradient;
  const std::span<std::byte> weights(store_.SliceWeights(bucket), layout.slice_bytes());
  const Buffer* const staging = PipeOf(bucket).staging.get();
  Stream& stream = *PipeOf(bucket).stream;
  const std::span<std::byte> updated =
      staging != nullptr ? staging->bytes().subspan(gradient.bytes().size(), weights.size())
                         : weights;
  std::vector<UpdateTask> tasks = TasksFor(
      prepared, bucket, (staging != nullptr ? *staging : gradient).as<float>(), updated.data());
  if (tasks.empty()) return Publish(bucket);

  int64_t bytes = 0;
  for (const UpdateTask& task : tasks) bytes += task.count * SizeOf(layout.dtype);
  timer_.Time(stage_, stream, bytes, [&] {
    if (!host_) return stream.Update(std::move(tasks));
    if (staging != nullptr) {
      stream.Copy(gradient.bytes(), staging->as<std::byte>());
      stream.Copy(weights, updated.data());  // The trainer may have changed them.
    }
    stream.RunOnHost([this, tasks = std::move(tasks)] { host_->Run(tasks); });
    if (staging != nullptr) stream.Copy(updated, weights.data());
  });
  return Publish(bucket);
}

std::shared_ptr<Event> Updater::Publish(int bucket) {
  Stream& stream = *PipeOf(bucket).stream;
  if (const auto& weights = store_.slice(bucket).weights; weights && store_.IsExposed(bucket)) {
    stream.Copy(weights->bytes(), store_.ArenaWeights(bucket));
  }
  return latest_[bucket] = stream.Record();
}

void Updater::Copy(int bucket, const ShardStore::Place& source, const ShardStore::Place& target) {
  Stream& stream = *PipeOf(bucket).stream;
  if (!source.offloaded || !target.offloaded) {
    return stream.Copy({source.data, source.size}, target.data);
  }
  stream.RunOnHost([source, target] { std::copy_n(source.data, source.size, target.data); });
}

void Updater::Drain() {
  for (const Pipe& pipe : pipes_) pipe.stream->Drain();
}

std::shared_ptr<Event> Updater::Conclude(const Prepared& prepared, std::function<void()> done) {
  for (int index = 0; index < std::ssize(prepared.tensors); ++index) {
    const auto& entry = prepared.tensors[index];
    if (!entry) continue;
    // A trainer's update counts in the history of the state, and leaves that of the weights alone.
    const Plan& plan = store_.plan();
    const Placement& place = plan.placement(index);
    const bool is_state = place.sharded && !plan.buckets()[place.first_bucket].fetched();
    if (!entry->rule && !is_state) continue;
    ShardStore::Past& tensor = store_.tensor(index).past;
    tensor.optimizer = *entry->optimizer;
    ++tensor.history.updates;
    if (entry->rule)
      tensor.history.moments = std::max(tensor.history.moments, MomentsOf(*entry->rule));
  }
  Stream& stream = *pipes_.front().stream;
  if (pipes_.size() > 1) stream.Wait(pipes_.back().stream->Record());
  stream.BeginSpan();
  stream.EndSpan([done = std::move(done)](const Span&) { done(); });
  return stream.Record();
}

}  // namespace shardkeep
