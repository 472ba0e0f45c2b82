#include "client/bucket_fill.h"

#include <algorithm>
#include <set>

namespace shardkeep {

void BucketFill::Keep(int tensor, const Gradient& gradient) {
  const auto piece =
      std::partition_point(bucket_.pieces.begin(), bucket_.pieces.end(),
                           [&](const Piece& other) { return other.tensor < tensor; });
  kept_.emplace_back(piece - bucket_.pieces.begin(), gradient);
}

void BucketFill::Write(float* buffer, const Writer& write) {
  std::vector<AccumulateTask> tasks;
  std::set<size_t> targets;  // The tasks of one call run side by side, and so must not share one.
  for (const auto& [index, gradient] : kept_) {
    if (!targets.insert(index).second) {
      write(std::exchange(tasks, {}));
      targets = {index};
    }
    const Piece& piece = bucket_.pieces[index];
    const auto* source = static_cast<const std::byte*>(gradient.data);
    tasks.push_back({.target = buffer + piece.offset,
                     .count = piece.count,
                     .scale = written_[index] ? 1.0F : 0.0F,
                     .addend = source + piece.tensor_offset * SizeOf(gradient.dtype),
                     .addend_dtype = gradient.dtype});
    written_[index] = true;
  }
  write(std::move(tasks));
  kept_.clear();
}

std::vector<int> BucketFill::Seal(float* buffer, const Writer& write) const {
  std::vector<int> tensors;
  std::vector<AccumulateTask> zeros;
  for (size_t index = 0; index < written_.size(); ++index) {
    const Piece& piece = bucket_.pieces[index];
    if (written_[index]) {
      tensors.push_back(piece.tensor);
    } else {
      zeros.push_back({buffer + piece.offset, piece.count, 0});
    }
  }
  if (!tensors.empty() && !zeros.empty()) write(std::move(zeros));
  return tensors;
}

}  // namespace shardkeep
