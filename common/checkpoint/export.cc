#include "common/checkpoint/export.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/base/ids.h"
#include "common/checkpoint/safetensors.h"
#include "common/sharding/catalog.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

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
    stored.name = prefix + PlainName(stored.name.substr(kBuffers.size()));
    if (names.contains(stored.name)) continue;
    contents.push_back({stored, std::nullopt, tracked.substr(stored.offset, stored.bytes)});
  }
}

absl::StatusOr<std::vector<Exported>> Contents(const CheckpointReader& reader,
                                               std::optional<DType> cast) {
  const Manifest& tensors = reader.index().tensors;
  std::vector<Exported> contents;
  for (int index = 0; index < std::ssize(tensors); ++index) {
    const TensorSpec& spec = tensors[index];
    if (spec.name.ends_with('>')) continue;  // Only the optimizer has this tensor.
    std::vector<std::string> names = spec.aliases;
    names.push_back(spec.name);
    const DType dtype = IsFloat(spec.dtype) ? cast.value_or(spec.dtype) : spec.dtype;
    StoredTensor stored{"", StoredName(dtype), spec.shape, spec.elements() * SizeOf(dtype)};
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

template <typename Value>
Value ElementOf(const std::string& values, size_t index) {
  Value value;
  std::memcpy(&value, &values[index * sizeof(Value)], sizeof(Value));
  return value;
}

std::string Cast(std::string values, DType from, DType to) {
  if (from == to || !IsFloat(from)) return values;
  const size_t count = values.size() / SizeOf(from);
  std::string cast(count * SizeOf(to), '\0');
  for (size_t i = 0; i < count; ++i) {
    float value = 0;
    if (from == DType::kFloat32) value = ElementOf<float>(values, i);
    if (from == DType::kBFloat16) value = static_cast<float>(ElementOf<BFloat16>(values, i));
    if (from == DType::kFloat16) value = static_cast<float>(ElementOf<Float16>(values, i));
    const auto put = [&](auto own) { std::memcpy(&cast[i * sizeof(own)], &own, sizeof(own)); };
    if (to == DType::kFloat32) put(value);
    if (to == DType::kBFloat16) put(BFloat16::From(value));
    if (to == DType::kFloat16) put(Float16::From(value));
  }
  return cast;
}

absl::Status WriteTensors(CheckpointReader& reader, std::vector<Exported> contents,
                          std::optional<DType> cast, const fs::path& path) {
  std::ranges::stable_sort(contents, std::greater<>(), &Exported::width);
  std::vector<StoredTensor> stored(contents.size());
  std::ranges::transform(contents, stored.begin(), &Exported::stored);
  SK_ASSIGN_OR_RETURN(FileWriter file, FileWriter::Create(path));
  const std::string header = WriteHeader(stored);
  SK_RETURN_IF_ERROR(file.Append(BytesIn(header)));
  for (auto& [entry, tensor, values] : contents) {
    if (tensor) {
      const TensorSpec& spec = reader.index().tensors[*tensor];
      values.resize(spec.elements() * SizeOf(spec.dtype));
      SK_RETURN_IF_ERROR(reader.Read(v1::Range::ARRAY_WEIGHTS, *tensor, 0, BytesIn(values)));
      values = Cast(RowMajor(spec, std::move(values)), spec.dtype, cast.value_or(spec.dtype));
    }
    const std::string written = std::move(values);
    SK_RETURN_IF_ERROR(file.Append(BytesIn(written)));
  }
  return file.Finish().status();
}

std::vector<std::vector<Exported>> IntoFiles(std::vector<Exported> contents, int64_t most_bytes) {
  std::vector<std::vector<Exported>> files(1);
  int64_t bytes = 0;
  for (Exported& entry : contents) {
    bytes += entry.stored.bytes;
    if (most_bytes > 0 && bytes > most_bytes && !files.back().empty()) {
      files.emplace_back();
      bytes = entry.stored.bytes;
    }
    files.back().push_back(std::move(entry));
  }
  return files;
}

absl::Status WriteText(const std::string& text, const fs::path& path) {
  SK_ASSIGN_OR_RETURN(FileWriter file, FileWriter::Create(path));
  SK_RETURN_IF_ERROR(file.Append(BytesIn(text)));
  return file.Finish().status();
}

}  // namespace

absl::StatusOr<fs::path> ExportModel(CheckpointReader& reader, const fs::path& path,
                                     const ExportOptions& options) {
  SK_ASSIGN_OR_RETURN(std::vector<Exported> contents, Contents(reader, options.dtype));
  std::vector<std::vector<Exported>> files = IntoFiles(std::move(contents), options.shard_bytes);
  const bool indexed = files.size() > 1;
  if (std::error_code ignored; indexed && fs::exists(path, ignored)) {
    return Refused(path.string(), " exists, and would be loaded in place of the new files. ",
                   "Remove it, or export into another folder.");
  }
  const std::string suffix = absl::StrCat(".", absl::Hex(RandomId()), ".partial");
  std::vector<std::string> written;
  const absl::Cleanup remove = [&] {
    for (const std::string& file : written) unlink((file + suffix).c_str());
  };
  nlohmann::json index;
  int64_t bytes = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name = absl::StrFormat("%s-%05d-of-%05d%s", path.stem().string(), i + 1,
                                             files.size(), path.extension().string());
    for (const Exported& entry : files[i]) {
      index["weight_map"][entry.stored.name] = name;
      bytes += entry.stored.bytes;
    }
    written.push_back(indexed ? path.parent_path() / name : path);
    SK_RETURN_IF_ERROR(
        WriteTensors(reader, std::move(files[i]), options.dtype, written.back() + suffix));
  }
  if (indexed) {
    index["metadata"]["total_size"] = bytes;
    written.push_back(path.string() + ".index.json");
    const auto text = index.dump(2, ' ', false, nlohmann::json::error_handler_t::replace);
    SK_RETURN_IF_ERROR(WriteText(text, written.back() + suffix));
    unlink(written.back().c_str());  // An older index must never list a mix of old and new files.
  }
  for (const std::string& file : written) {
    if (rename((file + suffix).c_str(), file.c_str()) != 0)
      return SystemError("cannot write ", file);
  }
  return written.back();
}

}  // namespace shardkeep
