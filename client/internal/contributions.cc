#include "client/internal/contributions.h"

#include <algorithm>

namespace shardkeep {

void Contributions::NoteIssued(int bucket, const BucketFill::Target& buffer,
                               std::vector<int> tensors) {
  if (!tensors.empty()) held_[buffer.data] = {bucket, buffer.dtype, std::move(tensors)};
}

void Contributions::NoteReuse(const std::byte* buffer) {
  const auto held = held_.extract(buffer);
  if (!held) return;
  for (const int tensor : held.mapped().tensors) incomplete_[tensor] = true;
}

void Contributions::Settle() {
  while (!held_.empty()) NoteReuse(held_.begin()->first);
}

void Contributions::NoteCleared(std::span<const int> tensors) {
  for (const int tensor : tensors) incomplete_[tensor] = false;
}

bool Contributions::Read(int tensor, float* target, BucketFill::Writer& writer) const {
  if (incomplete_[tensor]) return false;
  int64_t elements = 0;
  for (const Extent& extent : plan_.Extents(tensor)) elements += extent.count;
  writer.Write({{target, elements, 0}});
  for (const auto& [buffer, held] : held_) {
    if (!std::ranges::binary_search(held.tensors, tensor)) continue;
    const Piece& piece = plan_.buckets()[held.bucket].PieceOf(tensor);
    writer.Write({{.target = target + piece.tensor_offset,
                   .count = piece.count,
                   .scale = 1,
                   .addend = buffer + piece.offset * SizeOf(held.dtype),
                   .addend_dtype = held.dtype}});
  }
  return true;
}

}  // namespace shardkeep
