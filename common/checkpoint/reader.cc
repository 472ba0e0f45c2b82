#include "common/checkpoint/reader.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "common/base/limits.h"
#include "common/checkpoint/safetensors.h"

namespace shardkeep {

absl::StatusOr<CheckpointReader> CheckpointReader::Open(const std::filesystem::path& folder,
                                                        CheckpointIndex index) {
  CheckpointReader reader(folder, std::move(index));
  int64_t stored_bytes = 0;
  for (int shard = 0; shard < std::ssize(reader.index_.shards); ++shard) {
    const std::filesystem::path path = reader.PathOf(shard);
    SK_ASSIGN_OR_RETURN(const int64_t size, SizeOfFile(path));
    stored_bytes += size;
    const auto tensors = ReadHeader(size, std::bind_front(ReadAt, path));
    SK_RETURN_IF_ERROR(WithContext(path.string(), tensors.status()));
    for (const StoredTensor& tensor : *tensors) {
      const Part part{shard, tensor.offset, tensor.bytes};
      const size_t end = tensor.name.rfind('@') + 1;
      int64_t offset = 0;
      if (tensor.name == kTrackedKey) {
        reader.tracked_[shard] = part;
      } else if (absl::SimpleAtoi(tensor.name.substr(end), &offset) && offset >= 0 &&
                 offset <= kMaxElements) {
        reader.parts_[PlainName(tensor.name.substr(0, end)) + "0"][offset] = part;
      }
    }
  }
  // Callers allocate by the manifest.
  for (const TensorSpec& tensor : reader.index_.tensors) {
    if (tensor.elements() * SizeOf(tensor.dtype) <= stored_bytes) continue;
    return Damaged("the shards in ", folder.string(), " are too small to hold \"", tensor.name,
                   "\"");
  }
  return reader;
}

absl::Status CheckpointReader::Read(v1::Range::Array array, int tensor, int64_t offset,
                                    std::span<std::byte> host) {
  const TensorSpec& spec = index_.tensors[tensor];
  const int64_t width = SizeOf(DTypeOf(array, spec.dtype));
  const std::vector<Box>& pieces = index_.pieces[tensor];
  if (pieces.empty()) return ReadPiece(array, tensor, -1, offset, host);
  const Box whole = Box::Of(spec.shape);
  std::vector<std::byte> values;
  for (int piece = 0; piece < std::ssize(pieces); ++piece) {
    const int64_t begin = pieces[piece].CountBefore(whole, offset);
    const int64_t end = pieces[piece].CountBefore(whole, offset + std::ssize(host) / width);
    values.resize((end - begin) * width);
    SK_RETURN_IF_ERROR(ReadPiece(array, tensor, piece, begin, values));
    for (const Box::Run& run : pieces[piece].RunsIn(whole, begin, end)) {
      std::copy_n(&values[(run.inner - begin) * width], run.count * width,
                  &host[(run.outer - offset) * width]);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::ReadTransposed(v1::Range::Array array, int tensor, int64_t offset,
                                              std::span<std::byte> host) {
  const TensorSpec& spec = index_.tensors[tensor];
  const int64_t width = SizeOf(DTypeOf(array, spec.dtype));
  const int64_t rows = spec.shape[0];
  const int64_t count = std::ssize(host) / width;
  std::vector<std::byte> values;
  // Every `rows`th element of the transpose lies in one stored row, next to the one before.
  for (int64_t first = 0; first < std::min(rows, count); ++first) {
    const int64_t length = (count - first + rows - 1) / rows;
    const int64_t start = (offset + first) % rows * spec.shape[1] + (offset + first) / rows;
    values.resize(length * width);
    SK_RETURN_IF_ERROR(Read(array, tensor, start, values));
    for (int64_t at = 0; at < length; ++at) {
      std::copy_n(&values[at * width], width, &host[(first + at * rows) * width]);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::ReadPiece(v1::Range::Array array, int tensor, int piece,
                                         int64_t offset, std::span<std::byte> host) {
  const TensorSpec& spec = index_.tensors[tensor];
  const int64_t width = SizeOf(DTypeOf(array, spec.dtype));
  const std::map<int64_t, Part>& parts = parts_[KeyOf(array, spec.name, piece, 0)];
  if (array == v1::Range::ARRAY_MASTERS) std::ranges::fill(host, std::byte{0});
  const int64_t first = offset * width;
  const int64_t last = first + std::ssize(host);
  int64_t covered = first;
  auto at = parts.upper_bound(offset);
  for (at = at == parts.begin() ? at : std::prev(at); at != parts.end(); ++at) {
    const auto& [start, part] = *at;
    const int64_t begin = std::max(first, start * width);
    const int64_t end = std::min(last, start * width + part.bytes);
    if (begin >= last) break;
    if (begin >= end) continue;
    SK_RETURN_IF_ERROR(ReadAt(PathOf(part.shard), part.offset + begin - start * width,
                              host.subspan(begin - first, end - begin)));
    if (begin == covered) covered = end;
  }
  if (covered == last || array == v1::Range::ARRAY_MASTERS) return absl::OkStatus();
  return Damaged("no shard in ", folder_.string(), " has ",
                 KeyOf(array, spec.name, piece, covered / width));
}

absl::StatusOr<std::string> CheckpointReader::ReadTracked(int shard) const {
  std::string state(tracked_[shard].bytes, '\0');
  SK_RETURN_IF_ERROR(ReadAt(PathOf(shard), tracked_[shard].offset, BytesIn(state)));
  return state;
}

}  // namespace shardkeep
