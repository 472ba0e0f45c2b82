#include "client/bucket_fill.h"

#include <algorithm>

namespace shardkeep {
namespace {

template <typename Element>
void WritePiece(const Gradient& gradient, const Piece& piece, bool add, float* buffer) {
  const Element* source = static_cast<const Element*>(gradient.data) + piece.tensor_offset;
  float* target = buffer + piece.offset;
  const int64_t count = piece.count;
  if (add) {
    for (int64_t i = 0; i < count; ++i) target[i] += static_cast<float>(source[i]);
  } else if constexpr (std::is_same_v<Element, float>) {
    std::copy_n(source, count, target);
  } else {
    for (int64_t i = 0; i < count; ++i) target[i] = static_cast<float>(source[i]);
  }
}

}  // namespace

void BucketFill::Keep(int tensor, const Gradient& gradient) {
  const auto piece =
      std::partition_point(bucket_.pieces.begin(), bucket_.pieces.end(),
                           [&](const Piece& other) { return other.tensor < tensor; });
  kept_.emplace_back(piece - bucket_.pieces.begin(), gradient);
}

void BucketFill::Write(float* buffer) {
  for (const auto& [index, gradient] : kept_) {
    auto* write = WritePiece<float>;
    if (gradient.dtype == DType::kBFloat16) write = WritePiece<BFloat16>;
    if (gradient.dtype == DType::kFloat16) write = WritePiece<Float16>;
    write(gradient, bucket_.pieces[index], written_[index], buffer);
    written_[index] = true;
  }
  kept_.clear();
}

std::vector<int> BucketFill::Seal(float* buffer) const {
  std::vector<int> tensors;
  if (std::find(written_.begin(), written_.end(), true) == written_.end()) return tensors;
  for (size_t index = 0; index < written_.size(); ++index) {
    const Piece& piece = bucket_.pieces[index];
    if (written_[index]) {
      tensors.push_back(piece.tensor);
    } else {
      std::fill_n(buffer + piece.offset, piece.count, 0.0F);
    }
  }
  return tensors;
}

}  // namespace shardkeep
