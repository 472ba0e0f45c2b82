#include "common/checkpoint/export.h"

#include <algorithm>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "common/base/ids.h"
#include "common/checkpoint/safetensors.h"
#include "common/sharding/catalog.h"

namespace shardkeep {
namespace {

// In tracked state that is itself a safetensors file, this marks the model's buffers.
constexpr absl::string_view kBuffers = "buffers/";

struct Exported {
  StoredTensor stored;
  std::optional<int> tensor;  // Unset for a buffer.
  std::string values = {};    // Set only for a buffer.

  int64_t width() const {
    uint64_t elements = 1;  // A damaged shape may overflow this.
    for (const int64_t extent : stored.shape) elements *= extent;
    return stored.bytes / std::max<int64_t>(elements, 1);
  }
};

void AddBuffers(const std::string& tracked, const std::string& prefix,
                std::vector<Exported>& contents) {
  std::set<std::string> names;  // Several stages may have a copy of the same buffer.
  for (const Exported& other : contents) names.insert(other.stored.name);
  const auto others = ReadHeader(std::ssize(tracked), [&](int64_t at, std::span<std::byte> target) {
    std::copy_n(BytesIn(tracked).subspan(at, target.size()).data(), target.size(), target.data());
    return absl::OkStatus();
  });
  for (StoredTensor& stored : others.value_or(std::vector<StoredTensor>())) {
    if (!absl::StartsWith(stored.name, kBuffers)) continue;
    stored.name.replace(0, kBuffers.size(), prefix);
    if (names.contains(stored.name)) continue;
    contents.push_back({stored, std::nullopt, tracked.substr(stored.offset, stored.bytes)});
  }
}

absl::StatusOr<std::vector<Exported>> Contents(const CheckpointReader& reader) {
  const Manifest& tensors = reader.index().tensors;
  std::vector<Exported> contents;
  for (int index = 0; index < std::ssize(tensors); ++index) {
    const TensorSpec& spec = tensors[index];
    if (spec.name.ends_with('>')) continue;  // Only the optimizer has this tensor.
    std::vector<std::string> names = spec.aliases;
    names.push_back(spec.name);
    StoredTensor stored{"", StoredName(spec.dtype), spec.shape,
                        spec.elements() * SizeOf(spec.dtype)};
    if (spec.dtype == DType::kRaw) {
      stored.dtype = spec.element_type;
      stored.shape.pop_back();
    }
    for (const std::string& name : names) {
      stored.name = name;
      contents.push_back({stored, index});
    }
  }
  for (const int shard : reader.index().StageLeaders()) {
    SK_ASSIGN_OR_RETURN(const std::string tracked, reader.ReadTracked(shard));
    const int stage = reader.index().stages[shard];
    AddBuffers(tracked, reader.index().prefixed ? PrefixOfStage(stage) : "", contents);
  }
  std::ranges::stable_sort(contents, std::greater<>(), &Exported::width);
  return contents;
}

std::string RowMajor(const TensorSpec& spec, std::string values) {
  TensorSpec plain = spec;
  plain.strides.clear();
  if (!StoredDifference(spec, plain)) return values;
  const int64_t width = SizeOf(spec.dtype);
  std::string ordered(values.size(), '\0');
  for (int64_t element = 0; element < std::ssize(values) / width; ++element) {
    int64_t source = 0;
    int64_t rest = element;
    for (size_t axis = spec.shape.size(); axis-- > 0; rest /= spec.shape[axis]) {
      source += rest % spec.shape[axis] * spec.strides[axis];
    }
    std::copy_n(&values[source * width], width, &ordered[element * width]);
  }
  return ordered;
}

}  // namespace

absl::Status ExportModel(CheckpointReader& reader, const std::filesystem::path& path) {
  SK_ASSIGN_OR_RETURN(const std::vector<Exported> contents, Contents(reader));
  std::vector<StoredTensor> stored(contents.size());
  std::ranges::transform(contents, stored.begin(), &Exported::stored);

  const std::string partial = absl::StrCat(path.string(), ".", absl::Hex(RandomId()), ".partial");
  const absl::Cleanup remove = [&] { unlink(partial.c_str()); };
  SK_ASSIGN_OR_RETURN(FileWriter file, FileWriter::Create(partial));
  const std::string header = WriteHeader(stored);
  SK_RETURN_IF_ERROR(file.Append(BytesIn(header)));
  for (const auto& [entry, tensor, buffer] : contents) {
    std::string values = tensor ? std::string(entry.bytes, '\0') : buffer;
    if (tensor) {
      SK_RETURN_IF_ERROR(reader.Read(v1::Range::ARRAY_WEIGHTS, *tensor, 0, BytesIn(values)));
      values = RowMajor(reader.index().tensors[*tensor], std::move(values));
    }
    SK_RETURN_IF_ERROR(file.Append(BytesIn(values)));
  }
  SK_RETURN_IF_ERROR(file.Finish().status());
  if (rename(partial.c_str(), path.c_str()) == 0) return absl::OkStatus();
  return SystemError("cannot write ", path.string());
}

}  // namespace shardkeep
