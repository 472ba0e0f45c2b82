#include "worker/step/reducer.h"

#include <algorithm>

namespace shardkeep {

using OwnedPiece = ShardStore::OwnedPiece;

absl::StatusOr<std::unique_ptr<Reducer>> Reducer::Create(ShardStore& store, Device& device,
                                                         const std::vector<int>& hosts, Lane& lane,
                                                         StageTimer timer) {
  std::unique_ptr<Reducer> reducer(new Reducer(store, lane, timer));
  const Plan& plan = store.plan();
  SK_ASSIGN_OR_RETURN(reducer->incoming_,
                      device.Allocate(plan.largest_slice() * int64_t{sizeof(float)}));
  if (plan.sends_halves()) {
    SK_ASSIGN_OR_RETURN(reducer->halves_,
                        HalfReduction::Create(device, hosts, store.member(), plan.largest_slice()));
  }
  SK_ASSIGN_OR_RETURN(reducer->squares_,
                      device.Allocate((store.piece_count() + 1) * int64_t{sizeof(double)}));
  // That is more than two for each tensor and each bucket, and so for each piece.
  const int64_t staged = plan.sync_entries();
  SK_ASSIGN_OR_RETURN(reducer->folds_, device.Allocate(staged * int64_t{sizeof(double)}));
  SK_ASSIGN_OR_RETURN(reducer->staging_, device.AllocateStaging(staged * int64_t{sizeof(double)}));
  std::vector<FoldTask> squares;  // For gradients left from an earlier generation.
  for (int bucket = 0; bucket < plan.bucket_count(); ++bucket) {
    for (const OwnedPiece& piece : store.slice(bucket).pieces) {
      if (store.scale(piece) != 0) squares.push_back(reducer->SquaresTaskFor(piece));
    }
  }
  // NCCL connects two members at their first exchange, which should not be in a backward pass.
  std::unique_ptr<Buffer> zeros;
  if (reducer->halves_ && plan.device() != DeviceKind::kCpu) {
    SK_ASSIGN_OR_RETURN(zeros, device.Allocate(plan.members() * Plan::kAlignment * 2));
    reducer->halves_->Run(zeros->bytes(), DType::kBFloat16, reducer->incoming_->as<float>(),
                          *lane.communicator, *lane.stream);
  }
  lane.stream->Fold(std::move(squares));
  lane.stream->Drain();
  SK_RETURN_IF_ERROR(lane.Poll());
  return reducer;
}

Stream& Reducer::stream() {
  if (hold_) lane_.stream->Wait(std::exchange(hold_, nullptr));
  return *lane_.stream;
}

void Reducer::Reduce(int bucket, const Source& source, Completion done) {
  const Plan& plan = store_.plan();
  const Bucket& layout = plan.buckets()[bucket];
  const DType travelling = source.merged ? plan.reduce_dtype() : plan.travel_dtype(layout);
  const DType stored = !source.offset    ? travelling
                       : source.resident ? DType::kFloat32
                                         : layout.gradient_dtype;
  std::span<const std::byte> send = store_.ArenaBytes(source.offset.value_or(plan.zeros_offset()),
                                                      layout.elements * SizeOf(stored));
  ShardStore::Slice& slice = store_.slice(bucket);
  const bool adding = std::ranges::any_of(
      slice.pieces, [&](const OwnedPiece& piece) { return store_.scale(piece) != 0; });
  float* sum = (adding ? incoming_ : slice.gradient)->as<float>();

  std::vector<AccumulateTask> additions;
  std::vector<FoldTask> squares;
  for (const OwnedPiece& piece : slice.pieces) {
    if (adding) {
      additions.push_back({GradientOf(piece), piece.count, static_cast<float>(store_.scale(piece)),
                           sum + piece.offset});
    }
    squares.push_back(SquaresTaskFor(piece));
  }
  for (const Piece& piece : layout.pieces) store_.scale(piece.tensor, bucket) = 1;
  Stream& stream = this->stream();
  const auto enqueue = [&] {
    if (stored != travelling) {
      const std::span<std::byte> rounded =
          store_.ArenaBytes(plan.halves_offset(), layout.elements * SizeOf(travelling));
      stream.Cast({{send.data(), layout.elements, rounded.data(), travelling, stored}});
      send = rounded;
    }
    const std::span floats(reinterpret_cast<const float*>(send.data()),
                           send.size() / sizeof(float));
    if (travelling != DType::kFloat32) {
      halves_->Run(send, travelling, sum, *lane_.communicator, stream);
    } else if (!lane_.cross_group && !adding) {
      return lane_.communicator->ReduceAndMeasure(floats, sum, std::move(squares), stream);
    } else {
      lane_.communicator->ReduceScatter(floats, sum, stream);
    }
    if (lane_.cross_group) {
      lane_.cross_group->Sum({sum, static_cast<size_t>(layout.slice_elements)}, stream);
    }
    if (adding) stream.Accumulate(std::move(additions));
    stream.Fold(std::move(squares));
  };
  timer_.Time(kReduce, stream, layout.elements * SizeOf(travelling), enqueue,
              [&lane = lane_, done = std::move(done)] { done(lane.Poll()); });
}

void Reducer::Apply(const v1::Edit& edit, int64_t rounds) {
  const v1::Edit::Kind kind = edit.kind();
  const bool clears = kind == v1::Edit::KIND_DROP || kind == v1::Edit::KIND_ZERO;
  for (const int index : edit.tensors()) {
    ShardStore::Tensor& tensor = store_.tensor(index);
    if (kind == v1::Edit::KIND_DROP || kind == v1::Edit::KIND_DISOWN) tensor.has_gradient = false;
    if (kind == v1::Edit::KIND_WRITE || edit.create()) tensor.has_gradient = true;
    if (kind != v1::Edit::KIND_DISOWN && !edit.create()) {
      if (clears) tensor.edits = Digest();  // Members that had disagreed agree again.
      tensor.edits.Add(rounds).Add(kind).Add(edit.checksum());
      tensor.edits.AddReal(edit.factor()).AddReal(edit.low()).AddReal(edit.high());
    }
    for (double& scale : tensor.scales) {
      if (clears) scale = 0;
      if (kind != v1::Edit::KIND_SCALE || scale == 0) continue;
      scale *= edit.factor();
      // Clipping an infinite gradient scales it by zero, and that must not pass for finite.
      if (scale == 0) scale = std::numeric_limits<double>::min();
    }
  }
  if (kind == v1::Edit::KIND_CLAMP) Clamp(edit);
  if (kind == v1::Edit::KIND_WRITE) Write(edit.tensors(0), edit.bucket());
}

void Reducer::Clamp(const v1::Edit& edit) {
  // The bounds are on the mean of the members' gradients, and their sum is what is stored.
  const auto low = static_cast<float>(edit.low() * store_.plan().trainers());
  const auto high = static_cast<float>(edit.high() * store_.plan().trainers());
  std::vector<AccumulateTask> clamps;
  std::vector<FoldTask> squares;
  for (const int index : edit.tensors()) {
    for (const OwnedPiece* piece : store_.tensor(index).pieces) {
      if (!store_.slice(piece->bucket).gradient) continue;
      const auto scale = static_cast<float>(store_.scale(*piece));
      clamps.push_back({GradientOf(*piece), piece->count, scale, nullptr, low, high});
      squares.push_back(SquaresTaskFor(*piece));
    }
    const Placement& placement = store_.plan().placement(index);
    for (int bucket = placement.first_bucket; bucket < placement.end_bucket; ++bucket) {
      if (store_.slice(bucket).gradient) store_.scale(index, bucket) = 1;
    }
  }
  stream().Accumulate(std::move(clamps));
  lane_.stream->Fold(std::move(squares));
}

void Reducer::Write(int tensor, int bucket) {
  store_.scale(tensor, bucket) = store_.plan().trainers();  // What is written is the mean.
  for (const OwnedPiece* piece : store_.tensor(tensor).pieces) {
    if (piece->bucket != bucket) continue;
    stream().Copy(
        store_.ArenaBytes(store_.plan().slot_offset(0), piece->count * SizeOf(DType::kFloat32)),
        reinterpret_cast<std::byte*>(GradientOf(*piece)));
    lane_.stream->Fold({SquaresTaskFor(*piece)});
  }
}

std::vector<double> Reducer::Fold(std::vector<FoldTask> tasks) {
  const size_t count = tasks.size();
  if (count == 0) return {};
  for (size_t i = 0; i < count; ++i) tasks[i].result = folds_->as<double>() + i;
  stream().Fold(std::move(tasks));
  lane_.stream->Copy(folds_->bytes().first(count * sizeof(double)), staging_->bytes().data());
  lane_.stream->Drain();
  return {staging_->as<double>(), staging_->as<double>() + count};
}

void Reducer::Measure(SyncHeader& header) {
  const double* squares = staging_->as<double>();
  stream().Copy(squares_->bytes().first(store_.piece_count() * sizeof(double)),
                staging_->bytes().data());
  lane_.stream->Drain();
  for (int index = 0; index < store_.plan().tensors(); ++index) {
    const ShardStore::Tensor& tensor = store_.tensor(index);
    double sum = 0;
    for (const OwnedPiece* piece : tensor.pieces) {
      const double scale = store_.scale(*piece);
      if (scale != 0) sum += squares[piece->index] * scale * scale;
    }
    header.squares(index) = sum / store_.plan().shard_groups();  // Every group adds the same sum.
    header.users(index) = tensor.has_gradient ? 1 : 0;
  }
}

absl::Status Reducer::Share(SyncHeader& header) {
  const std::span<double> staged(staging_->as<double>(), header.entries().size());
  std::ranges::copy(header.entries(), staged.begin());
  const std::span<std::byte> local = std::as_writable_bytes(staged);
  const std::span<std::byte> shared =
      store_.ArenaBytes(store_.plan().sync_offset(), std::ssize(local));
  Stream& stream = *lane_.stream;
  timer_.Time(kReduce, stream, 0, [&] {
    stream.Copy(local, shared.data());
    const std::span<double> values(reinterpret_cast<double*>(shared.data()), staged.size());
    lane_.communicator->AllReduce(values, stream);
    if (lane_.cross_group) lane_.cross_group->Sum(values, stream);
    stream.Copy(shared, local.data());
  });
  stream.Drain();
  std::ranges::copy(staged, header.entries().begin());
  return lane_.Poll();
}

float* Reducer::GradientOf(const OwnedPiece& piece) const {
  return store_.slice(piece.bucket).gradient->as<float>() + piece.offset;
}

FoldTask Reducer::SquaresTaskFor(const OwnedPiece& piece) const {
  return {GradientOf(piece), piece.count, squares_->as<double>() + piece.index};
}

}  // namespace shardkeep
