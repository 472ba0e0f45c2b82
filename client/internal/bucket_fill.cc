#include "client/internal/bucket_fill.h"

namespace shardkeep {
namespace {

// Collects the tasks of one kernel launch.
class Batch {
 public:
  Batch(const BucketFill::Target& buffer, BucketFill::Writer& writer)
      : buffer_(buffer), writer_(writer) {}

  // Writes zeros if `values` is null.
  void Put(const Piece& piece, const std::byte* values, DType dtype, bool adds) {
    std::byte* const target = buffer_.data + piece.offset * SizeOf(buffer_.dtype);
    if (buffer_.dtype != DType::kFloat32) {
      return casts_.push_back({values, piece.count, target, buffer_.dtype, dtype});
    }
    additions_.push_back({.target = reinterpret_cast<float*>(target),
                          .count = piece.count,
                          .scale = adds ? 1.0F : 0.0F,
                          .addend = values,
                          .addend_dtype = dtype});
  }

  void Launch() {
    if (!additions_.empty()) writer_.Write(std::exchange(additions_, {}));
    if (!casts_.empty()) writer_.Cast(std::exchange(casts_, {}));
  }

 private:
  const BucketFill::Target buffer_;
  BucketFill::Writer& writer_;
  std::vector<AccumulateTask> additions_;
  std::vector<CastTask> casts_;
};

}  // namespace

void BucketFill::Add(int tensor, const Gradient& gradient) {
  const auto piece =
      std::partition_point(bucket_.pieces.begin(), bucket_.pieces.end(),
                           [&](const Piece& other) { return other.tensor < tensor; });
  pending_.emplace_back(piece - bucket_.pieces.begin(), gradient);
}

void BucketFill::Write(const Target& buffer, Writer& writer) {
  Batch batch(buffer, writer);
  // The tasks of a launch run concurrently, so their targets must differ.
  std::vector<bool> targets(written_.size());
  for (const auto& [index, gradient] : pending_) {
    if (targets[index]) {
      batch.Launch();
      targets.assign(targets.size(), false);
    }
    targets[index] = true;
    const Piece& piece = bucket_.pieces[index];
    const auto* source = static_cast<const std::byte*>(gradient.data);
    batch.Put(piece, source + piece.tensor_offset * SizeOf(gradient.dtype), gradient.dtype,
              written_[index]);
    written_[index] = true;
  }
  batch.Launch();
  pending_.clear();
}

std::vector<int> BucketFill::Seal(const Target& buffer, Writer& writer) const {
  std::vector<int> tensors;
  Batch zeros(buffer, writer);
  for (size_t index = 0; index < written_.size(); ++index) {
    const Piece& piece = bucket_.pieces[index];
    if (written_[index]) {
      tensors.push_back(piece.tensor);
    } else {
      zeros.Put(piece, nullptr, DType::kFloat32, /*adds=*/false);
    }
  }
  if (!tensors.empty()) zeros.Launch();
  return tensors;
}

}  // namespace shardkeep
