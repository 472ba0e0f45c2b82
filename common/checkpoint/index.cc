#include "common/checkpoint/index.h"

#include <map>
#include <nlohmann/json.hpp>

#include "common/limits.h"

namespace shardkeep {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kLongestIndex = 1 << 30;

// It covers all that follows it, so that the file can be checked before it is understood.
std::string FirstLine(absl::string_view rest) {
  Checksum checksum;
  checksum.Add(std::as_bytes(std::span(rest.data(), rest.size())));
  return absl::StrCat(R"({"checksum": ")", checksum.Text(), "\",\n");
}

DType DTypeNamed(const std::string& name) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (name == NameOf(dtype)) return dtype;
  }
  return DType{};
}

absl::StatusOr<CheckpointIndex> FromJson(const Json& json) {
  CheckpointIndex index{
      .model = json.at("model"), .steps = json.at("steps"), .exact = json.at("exact")};
  SK_ASSIGN_OR_RETURN(index.level, ParseLevel(json.at("level").get<std::string>()));
  SK_RETURN_IF_ERROR(CheckRange("the number of steps", index.steps, 0, kMaxElements));
  for (const Json& tensor : json.at("tensors")) {
    index.tensors.push_back({.name = tensor.at("name"),
                             .shape = tensor.at("shape"),
                             .dtype = DTypeNamed(tensor.at("dtype")),
                             .strides = tensor.at("strides"),
                             .aliases = tensor.at("aliases")});
    v1::History& history = index.histories.emplace_back();
    history.set_optimizer(tensor.at("optimizer").get<std::string>());
    history.set_updates(tensor.at("updates"));
    history.set_moments(tensor.at("moments"));
  }
  for (const Json& shard : json.at("shards")) {
    index.shards.push_back({shard.at("file"), shard.at("bytes"), shard.at("checksum")});
    if (index.shards.back().name.find('/') != std::string::npos) {
      return Invalid("a shard lies outside its folder.");
    }
  }
  SK_RETURN_IF_ERROR(CheckRange("the number of shards", std::ssize(index.shards), 1, kMaxMembers));
  SK_RETURN_IF_ERROR(Validate({.tensors = index.tensors}));
  return index;
}

}  // namespace

absl::StatusOr<CheckpointIndex> CheckpointIndex::Read(const std::filesystem::path& folder) {
  const std::string path = folder / kFileName;
  SK_ASSIGN_OR_RETURN(const int64_t size, SizeOfFile(path));
  std::string text(std::min(size, kLongestIndex), '\0');
  SK_RETURN_IF_ERROR(ReadAt(path, 0, BytesIn(text)));
  const size_t rest = text.find('\n') + 1;
  if (text.substr(0, rest) != FirstLine(absl::string_view(text).substr(rest))) {
    return Damaged(path, " is truncated or altered: its checksum is not that in its first line");
  }
  try {
    const Json json = Json::parse(text);
    if (const int version = json.at("version"); version != kFormatVersion) {
      return Refused(path, " has format version ", version, ", and this release reads up to ",
                     kFormatVersion, ". Use the release that wrote it, or a later one.");
    }
    auto index = FromJson(json);
    return index.ok() ? index : Damaged(path, " is not valid: ", index.status().message());
  } catch (const Json::exception& error) {
    return Damaged(path, " is not valid: ", error.what());
  }
}

absl::Status CheckpointIndex::Write(const std::filesystem::path& folder) const {
  Json json = {{"format", "shardkeep"}, {"version", kFormatVersion},
               {"model", model},        {"level", std::string(NameOf(level))},
               {"steps", steps},        {"exact", exact}};
  for (const FileSummary& shard : shards) {
    json["shards"].push_back(
        {{"file", shard.name}, {"bytes", shard.bytes}, {"checksum", shard.checksum}});
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    json["tensors"].push_back({{"name", tensors[i].name},
                               {"aliases", tensors[i].aliases},
                               {"shape", tensors[i].shape},
                               {"strides", tensors[i].strides},
                               {"dtype", std::string(NameOf(tensors[i].dtype))},
                               {"optimizer", histories[i].optimizer()},
                               {"updates", histories[i].updates()},
                               {"moments", histories[i].moments()}});
  }
  // Without its opening brace and line break.
  const std::string rest =
      json.dump(1, ' ', false, Json::error_handler_t::replace).substr(2) + "\n";
  const std::string text = FirstLine(rest) + rest;
  SK_ASSIGN_OR_RETURN(FileWriter file, FileWriter::Create(folder / kFileName));
  SK_RETURN_IF_ERROR(file.Append(BytesIn(text)));
  return file.Finish().status();
}

absl::StatusOr<std::vector<int>> CheckpointIndex::Match(const Manifest& others) const {
  constexpr absl::string_view kRemedy =
      ". Build the model that it is of, or use another directory.";
  std::map<std::string, int> unmatched;
  for (int i = 0; i < std::ssize(tensors); ++i) unmatched[tensors[i].name] = i;
  std::vector<int> matches;
  for (const TensorSpec& other : others) {
    matches.push_back(-1);
    if (other.dtype == DType::kByte) continue;
    const auto found = unmatched.extract(other.name);
    if (!found) return Refused("it is of another model, without \"", other.name, "\"", kRemedy);
    matches.back() = found.mapped();
    if (const auto difference = StoredDifference(tensors[found.mapped()], other)) {
      return Refused("it is of another model: \"", other.name, "\" has ", difference->first,
                     " there, and ", difference->second, " here", kRemedy);
    }
  }
  if (unmatched.empty()) return matches;
  return Refused("it is of another model, which has \"", unmatched.begin()->first, "\"", kRemedy);
}

std::string KeyOf(v1::Range::Array array, const std::string& tensor, int64_t offset) {
  constexpr std::array kArrays = {"weights", "masters", "moment0", "moment1", "moment2"};
  return absl::StrCat(kArrays.at(array), "/", tensor, "@", offset);
}

}  // namespace shardkeep
