#include "common/checkpoint/index.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/base/limits.h"

namespace shardkeep {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kLongestIndex = 1 << 30;
constexpr int kMostAncestors = 64;

// The first line holds the checksum of the rest, so the file can be checked before it is parsed.
std::string FirstLine(absl::string_view rest) {
  Checksum checksum;
  checksum.Add(std::as_bytes(std::span(rest.data(), rest.size())));
  return absl::StrCat(R"({"checksum": ")", checksum.Text(), "\",\n");
}

DType DTypeNamed(const std::string& name) {
  for (const DType dtype :
       {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kRaw, DType::kState}) {
    if (name == NameOf(dtype)) return dtype;
  }
  return DType{};
}

absl::Status CheckPieces(const CheckpointIndex& index) {
  for (size_t i = 0; i < index.tensors.size(); ++i) {
    const TensorSpec& tensor = index.tensors[i];
    const std::vector<Box>& pieces = index.pieces[i];
    SK_RETURN_IF_ERROR(CheckRange("the number of pieces", std::ssize(pieces), 0, kMaxMembers));
    if (pieces.empty() || (tensor.strides.empty() && Tile(pieces, tensor.shape))) continue;
    return Invalid("the pieces of \"", tensor.name, "\" do not make it up.");
  }
  return absl::OkStatus();
}

std::string TextOfRun(uint64_t run) { return absl::StrCat(absl::Hex(run, absl::kZeroPad16)); }

uint64_t RunIn(const Json& json) {
  uint64_t run = 0;
  return absl::SimpleHexAtoi(json.value("run", ""), &run) ? run : 0;
}

void ReadOptionalKeys(const Json& json, CheckpointIndex& index) {
  index.folder = json.value("folder", "");
  index.job = json.value("job", "");
  index.lineage.set_run(RunIn(json));
  for (const Json& entry : json.value("ancestors", Json::array())) {
    v1::Lineage::Ancestor& ancestor = *index.lineage.add_ancestors();
    ancestor.set_run(RunIn(entry));
    ancestor.set_steps(entry.at("steps"));
  }
  if (json.contains("finite")) index.finite = json.at("finite").get<bool>();
}

void WriteOptionalKeys(const CheckpointIndex& index, Json& json) {
  json.update(
      {{"folder", index.folder}, {"job", index.job}, {"run", TextOfRun(index.lineage.run())}});
  for (const v1::Lineage::Ancestor& ancestor : index.lineage.ancestors()) {
    json["ancestors"].push_back({{"run", TextOfRun(ancestor.run())}, {"steps", ancestor.steps()}});
  }
  if (index.finite) json["finite"] = *index.finite;
}

std::vector<std::string> PlainNames(std::vector<std::string> names) {
  for (std::string& name : names) name = PlainName(std::move(name));
  return names;
}

absl::StatusOr<CheckpointIndex> FromJson(const Json& json) {
  CheckpointIndex index{.model = json.at("model"),
                        .steps = json.at("steps"),
                        .exact = json.at("exact"),
                        .prefixed = json.value("prefixed", false)};
  SK_ASSIGN_OR_RETURN(index.level, ParseLevel(json.at("level").get<std::string>()));
  SK_RETURN_IF_ERROR(CheckRange("the number of steps", index.steps, 0, kMaxElements));
  ReadOptionalKeys(json, index);
  for (const Json& tensor : json.at("tensors")) {
    const DType dtype = DTypeNamed(tensor.at("dtype"));
    index.tensors.push_back({.name = PlainName(tensor.at("name")),
                             .shape = tensor.at("shape"),
                             .dtype = dtype,
                             .trainable = IsFloat(dtype),
                             .strides = tensor.at("strides"),
                             .aliases = PlainNames(tensor.at("aliases")),
                             .element_type = tensor.value("element_type", "")});
    v1::History& history = index.histories.emplace_back();
    history.set_optimizer(tensor.at("optimizer").get<std::string>());
    history.set_updates(tensor.at("updates"));
    history.set_moments(tensor.at("moments"));
    std::vector<Box>& pieces = index.pieces.emplace_back();
    for (const Json& piece : tensor.value("pieces", Json::array())) {
      pieces.push_back({piece.at("origin"), piece.at("shape")});
    }
  }
  for (const Json& shard : json.at("shards")) {
    index.shards.push_back({shard.at("file"), shard.at("bytes"), shard.at("checksum")});
    index.parts.push_back(shard.value("part", 0));
    index.stages.push_back(shard.value("stage", 0));
    if (index.shards.back().name.find('/') != std::string::npos) {
      return Invalid("a shard lies outside its folder.");
    }
  }
  SK_RETURN_IF_ERROR(CheckRange("the number of shards", std::ssize(index.shards), 1, kMaxMembers));
  SK_RETURN_IF_ERROR(Validate({.tensors = index.tensors}));
  SK_RETURN_IF_ERROR(CheckPieces(index));
  return index;
}

}  // namespace

absl::StatusOr<CheckpointIndex> CheckpointIndex::Read(const std::filesystem::path& from) {
  const std::string path = from / kFileName;
  SK_ASSIGN_OR_RETURN(const int64_t size, SizeOfFile(path));
  std::string text(std::min(size, kLongestIndex), '\0');
  SK_RETURN_IF_ERROR(ReadAt(path, 0, BytesIn(text)));
  const size_t rest = text.find('\n') + 1;
  if (text.substr(0, rest) != FirstLine(absl::string_view(text).substr(rest))) {
    return Damaged(path, " is truncated or altered: its checksum is not that in its first line");
  }
  try {
    const Json json = Json::parse(text);
    if (const int version = json.at("version"); version < 1 || version > kFormatVersion) {
      return Refused(path, " has format version ", version, ", and this release reads up to ",
                     kFormatVersion, ". Use the release that wrote it, or a later one.");
    }
    auto index = FromJson(json);
    return index.ok() ? index : Damaged(path, " is not valid: ", index.status().message());
  } catch (const Json::exception& error) {
    return Damaged(path, " is not valid: ", error.what());
  }
}

absl::Status CheckpointIndex::Write(const std::filesystem::path& into) const {
  Json json = {{"format", "shardkeep"}, {"version", version()},
               {"model", model},        {"level", std::string(NameOf(level))},
               {"steps", steps},        {"exact", exact}};
  WriteOptionalKeys(*this, json);
  if (divided()) json["prefixed"] = prefixed;
  for (size_t i = 0; i < shards.size(); ++i) {
    json["shards"].push_back(
        {{"file", shards[i].name}, {"bytes", shards[i].bytes}, {"checksum", shards[i].checksum}});
    if (divided()) json["shards"].back().update({{"part", parts[i]}, {"stage", stages[i]}});
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    json["tensors"].push_back({{"name", PlainName(tensors[i].name)},
                               {"aliases", PlainNames(tensors[i].aliases)},
                               {"shape", tensors[i].shape},
                               {"strides", tensors[i].strides},
                               {"dtype", std::string(NameOf(tensors[i].dtype))},
                               {"optimizer", histories[i].optimizer()},
                               {"updates", histories[i].updates()},
                               {"moments", histories[i].moments()}});
    if (tensors[i].dtype == DType::kRaw) {
      json["tensors"].back()["element_type"] = tensors[i].element_type;
    }
    for (const auto& [origin, shape] : pieces[i]) {
      json["tensors"].back()["pieces"].push_back({{"origin", origin}, {"shape", shape}});
    }
  }
  // FirstLine supplies the opening brace and line break.
  const std::string rest =
      json.dump(1, ' ', false, Json::error_handler_t::replace).substr(2) + "\n";
  const std::string text = FirstLine(rest) + rest;
  SK_ASSIGN_OR_RETURN(FileWriter file, FileWriter::Create(into / kFileName));
  SK_RETURN_IF_ERROR(file.Append(BytesIn(text)));
  return file.Finish().status();
}

bool CheckpointIndex::IsInLineage(const v1::Lineage& heir) const {
  if (heir.run() != 0 && heir.run() == lineage.run()) return true;
  return std::ranges::any_of(heir.ancestors(), [&](const v1::Lineage::Ancestor& ancestor) {
    return ancestor.run() == lineage.run() && steps <= ancestor.steps();
  });
}

bool CheckpointIndex::divided() const {
  return std::ranges::any_of(parts, [](int part) { return part != 0; });
}

int CheckpointIndex::version() const {
  if (!std::ranges::all_of(tensors, IsFloat, &TensorSpec::dtype)) return 3;
  return divided() ? 2 : 1;
}

std::vector<int> CheckpointIndex::StageLeaders() const {
  std::vector<int> leaders = {0};
  for (int shard = 1; shard < std::ssize(stages); ++shard) {
    if (stages[shard] == std::ssize(leaders)) leaders.push_back(shard);
  }
  return leaders;
}

absl::StatusOr<std::vector<int>> CheckpointIndex::Match(const Manifest& others) const {
  constexpr absl::string_view kRemedy =
      ". Build the model that it is of, or use another directory.";
  std::map<std::string, int> unmatched;
  for (int i = 0; i < std::ssize(tensors); ++i) unmatched[PlainName(tensors[i].name)] = i;
  std::vector<int> matches;
  for (const TensorSpec& other : others) {
    matches.push_back(-1);
    if (other.dtype == DType::kByte) continue;
    const auto found = unmatched.extract(PlainName(other.name));
    if (!found) return Refused("it is of another model, without \"", other.name, "\"", kRemedy);
    matches.back() = found.mapped();
    // State describes itself, and the room that it is given may differ between runs.
    if (other.dtype == DType::kState && tensors[found.mapped()].dtype == other.dtype) continue;
    if (const auto difference = StoredDifference(tensors[found.mapped()], other)) {
      return Refused("it is of another model: \"", other.name, "\" has ", difference->first,
                     " there, and ", difference->second, " here", kRemedy);
    }
  }
  if (unmatched.empty()) return matches;
  return Refused("it is of another model, which has \"", unmatched.begin()->first, "\"", kRemedy);
}

void Descend(v1::Lineage& heir, const CheckpointIndex& loaded) {
  const v1::Lineage before = heir;
  heir.clear_ancestors();
  const auto add = [&](uint64_t run, int64_t steps) {
    auto& ancestors = *heir.mutable_ancestors();
    const auto known = std::ranges::find(ancestors, run, &v1::Lineage::Ancestor::run);
    if (known != ancestors.end()) return known->set_steps(std::max(known->steps(), steps));
    if (ancestors.size() == kMostAncestors || (run != 0 && run == heir.run())) return;
    v1::Lineage::Ancestor& ancestor = *ancestors.Add();
    ancestor.set_run(run);
    ancestor.set_steps(steps);
  };
  add(loaded.lineage.run(), loaded.steps);
  for (const v1::Lineage* lineage : {&loaded.lineage, &before}) {
    for (const auto& ancestor : lineage->ancestors()) add(ancestor.run(), ancestor.steps());
  }
}

std::string PlainName(std::string name) {
  for (const std::string_view wrapper : {"_orig_mod.", "_checkpoint_wrapped_module."}) {
    for (size_t at = 0; (at = name.find(wrapper, at)) != std::string::npos;) {
      // A shard's key, and the name of a tensor's state, have more before the tensor's name.
      const bool is_whole = at == 0 || absl::StrContains("./ ", name[at - 1]);
      is_whole ? void(name.erase(at, wrapper.size())) : void(++at);
    }
  }
  return name;
}

std::string KeyOf(v1::Range::Array array, const std::string& tensor, int piece, int64_t offset) {
  constexpr std::array kArrays = {"weights", "masters", "moment0", "moment1", "moment2"};
  return absl::StrCat(kArrays.at(array), piece < 0 ? "" : absl::StrCat(".", piece), "/",
                      PlainName(tensor), "@", offset);
}

}  // namespace shardkeep
