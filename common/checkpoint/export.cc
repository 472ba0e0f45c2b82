#include "common/checkpoint/export.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "common/base/file_descriptor.h"
#include "common/base/ids.h"
#include "common/base/paths.h"
#include "common/sharding/catalog.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

int64_t WidthOf(const ExportedTensor& tensor) {
  uint64_t elements = 1;  // A damaged shape may overflow this.
  for (const int64_t extent : tensor.stored.shape) elements *= extent;
  return tensor.stored.bytes / std::max<int64_t>(elements, 1);
}

template <typename Value>
Value ElementOf(const std::string& values, size_t index) {
  Value value;
  std::memcpy(&value, &values[index * sizeof(Value)], sizeof(Value));
  return value;
}

std::string Cast(std::string values, DType from, DType to) {
  if (from == to) return values;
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

void CastOnReading(ExportedTensor& tensor, DType to) {
  for (const DType from : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (tensor.buffer || tensor.stored.dtype != StoredName(from)) continue;
    tensor.stored.dtype = StoredName(to);
    tensor.stored.bytes = tensor.stored.bytes / SizeOf(from) * SizeOf(to);
    tensor.read = [read = std::move(tensor.read), from, to]() -> absl::StatusOr<std::string> {
      SK_ASSIGN_OR_RETURN(std::string values, read());
      return Cast(std::move(values), from, to);
    };
    return;
  }
}

absl::Status WriteTensors(std::vector<ExportedTensor> contents, const fs::path& path) {
  std::ranges::stable_sort(contents, std::greater<>(), WidthOf);
  std::vector<StoredTensor> stored(contents.size());
  std::ranges::transform(contents, stored.begin(), &ExportedTensor::stored);
  SK_ASSIGN_OR_RETURN(FileWriter file, FileWriter::Create(path));
  const std::string header = WriteHeader(stored);
  SK_RETURN_IF_ERROR(file.Append(BytesIn(header)));
  for (const ExportedTensor& tensor : contents) {
    SK_ASSIGN_OR_RETURN(const std::string values, tensor.read());
    SK_RETURN_IF_ERROR(file.Append(BytesIn(values)));
  }
  return file.Finish().status();
}

std::vector<std::vector<ExportedTensor>> IntoFiles(std::vector<ExportedTensor> contents,
                                                   int64_t most_bytes) {
  std::vector<std::vector<ExportedTensor>> files(1);
  int64_t bytes = 0;
  for (ExportedTensor& entry : contents) {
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

absl::StatusOr<std::vector<ExportedTensor>> ContentsOf(CheckpointReader& reader) {
  const CheckpointIndex& index = reader.index();
  std::vector<ExportedTensor> contents;
  for (int tensor = 0; tensor < std::ssize(index.tensors); ++tensor) {
    const TensorSpec& spec = index.tensors[tensor];
    if (spec.name.ends_with('>')) continue;  // Only the optimizer has this tensor.
    const auto read = [&reader, &spec, tensor]() -> absl::StatusOr<std::string> {
      std::string values(spec.elements() * SizeOf(spec.dtype), '\0');
      SK_RETURN_IF_ERROR(reader.Read(v1::Range::ARRAY_WEIGHTS, tensor, 0, BytesIn(values)));
      return RowMajor(spec.shape, spec.strides, std::move(values));
    };
    const ExportedTensor exported{AsStoredTensor(spec), /*buffer=*/false, read};
    contents.push_back(exported);
    for (const std::string& alias : spec.aliases)
      contents.emplace_back(exported).stored.name = alias;
  }
  std::set<std::string> names;  // Several stages may have a copy of the same buffer.
  for (const ExportedTensor& tensor : contents) names.insert(tensor.stored.name);
  for (const int shard : index.StageLeaders()) {
    SK_ASSIGN_OR_RETURN(const std::string tracked, reader.ReadTracked(shard));
    for (StoredTensor& stored : BuffersIn(tracked)) {
      if (index.prefixed) stored.name.insert(0, PrefixOfStage(index.stages[shard]));
      if (!names.insert(stored.name).second) continue;
      const auto read = [values = tracked.substr(stored.offset, stored.bytes)] { return values; };
      contents.push_back({stored, /*buffer=*/true, read});
    }
  }
  return contents;
}

absl::StatusOr<fs::path> ExportModel(std::vector<ExportedTensor> contents, const fs::path& path,
                                     const ExportOptions& options) {
  for (ExportedTensor& tensor : contents) {
    if (options.dtype) CastOnReading(tensor, *options.dtype);
  }
  std::vector<std::vector<ExportedTensor>> files =
      IntoFiles(std::move(contents), options.shard_bytes);
  const bool indexed = files.size() > 1;
  if (indexed && ModificationTime(path).ok()) {
    return Refused(path.string(), " exists, and would be loaded in place of the new files. ",
                   "Remove it, or export into another folder.");
  }
  // An object cannot be renamed, but appears only once it is whole.
  const bool renames = !IsUrl(path.native());
  const std::string suffix = renames ? absl::StrCat(".", absl::Hex(RandomId()), ".partial") : "";
  const std::string index_path = path.string() + ".index.json";
  // An older index must never list a mix of old and new files.
  if (indexed && !renames) RemoveFile(index_path).IgnoreError();
  std::vector<std::string> written;
  const absl::Cleanup remove = [&] {
    for (size_t i = 0; renames && i < written.size(); ++i)
      RemoveFile(written[i] + suffix).IgnoreError();
  };
  nlohmann::json index;
  int64_t bytes = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name = absl::StrFormat("%s-%05d-of-%05d%s", path.stem().string(), i + 1,
                                             files.size(), path.extension().string());
    for (const ExportedTensor& entry : files[i]) {
      index["weight_map"][entry.stored.name] = name;
      bytes += entry.stored.bytes;
    }
    written.push_back(indexed ? path.parent_path() / name : path);
    SK_RETURN_IF_ERROR(WriteTensors(std::move(files[i]), written.back() + suffix));
  }
  if (indexed) {
    index["metadata"]["total_size"] = bytes;
    written.push_back(index_path);
    const auto text = index.dump(2, ' ', false, nlohmann::json::error_handler_t::replace);
    SK_RETURN_IF_ERROR(WriteText(text, written.back() + suffix));
    if (renames) RemoveFile(index_path).IgnoreError();
  }
  for (const std::string& file : written) {
    if (renames && rename((file + suffix).c_str(), file.c_str()) != 0)
      return SystemError("cannot write ", file);
  }
  if (!indexed) RemoveFile(index_path).IgnoreError();  // It would lead a loader to older weights.
  return written.back();
}

}  // namespace shardkeep
