#include "common/checkpoint/folder.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/ids.h"
#include "common/checkpoint/index.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUnfinishedPrefix = ".unfinished-";
constexpr const char* kDamagedMarker = ".damaged";

std::optional<int> MemberOfShard(const std::string& name) {
  const absl::string_view number =
      absl::StripSuffix(absl::StripPrefix(name, "shard-"), ".safetensors");
  int member = 0;
  if (absl::SimpleAtoi(number, &member) && name == NameOfShard(member)) return member;
  return std::nullopt;
}

std::optional<uint64_t> RunOfMarker(absl::string_view name) {
  uint64_t run = 0;
  if (!absl::ConsumePrefix(&name, kUnfinishedPrefix)) return std::nullopt;
  if (!absl::SimpleHexAtoi(name.substr(0, name.find('-')), &run)) return std::nullopt;
  return run;
}

bool IsGoneAfterRemoval(const fs::path& path) {
  const absl::Status status = RemoveFile(path);
  return status.ok() || absl::IsNotFound(status);
}

}  // namespace

std::optional<FolderName> FolderName::Parse(absl::string_view text) {
  const std::vector<absl::string_view> parts = absl::StrSplit(text, '-');
  FolderName name;
  if (parts.size() != 3 || parts[0] != "step" || !absl::SimpleAtoi(parts[1], &name.steps) ||
      !absl::SimpleAtoi(parts[2], &name.serial)) {
    return std::nullopt;
  }
  return name;
}

std::optional<FolderName> FolderName::ParseExact(absl::string_view text) {
  const std::optional<FolderName> name = Parse(text);
  const bool exact = name && name->Text() == text && name->serial > 0 &&
                     name->serial <= std::numeric_limits<uint32_t>::max();
  return exact ? name : std::nullopt;
}

std::string FolderName::Text() const {
  return absl::StrCat("step-", absl::Dec(steps, absl::kZeroPad8), "-", serial);
}

std::string NameOfShard(int member) {
  return absl::StrCat("shard-", absl::Dec(member, absl::kZeroPad5), ".safetensors");
}

bool IsCheckpoint(const fs::path& path) {
  const absl::StatusOr<FolderContents> contents = FolderContents::Read(path);
  return contents.ok() && (std::ranges::count(contents->shards, 0) > 0 ||
                           (FolderName::Parse(path.filename().string()) && contents->has_manifest));
}

absl::StatusOr<FolderContents> FolderContents::Read(const fs::path& folder) {
  SK_ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, ListFolder(folder));
  FolderContents contents;
  for (const auto& [name, type] : entries) {
    const std::optional<int> member = MemberOfShard(name);
    const bool manifest = name == CheckpointIndex::kFileName;
    if (member) contents.shards.push_back(*member);
    if (const auto run = RunOfMarker(name)) contents.unfinished.push_back({name, *run});
    contents.has_manifest |= manifest;
    contents.has_links |= (member || manifest) && type == fs::file_type::symlink;
    contents.found_damaged |= name == kDamagedMarker;
  }
  return contents;
}

absl::StatusOr<fs::path> MarkUnfinished(const fs::path& folder, uint64_t run) {
  fs::path marker =
      folder / absl::StrCat(kUnfinishedPrefix, absl::Hex(run), "-", absl::Hex(RandomId()));
  SK_RETURN_IF_ERROR(MakeMarker(marker));
  return marker;
}

void RecordIntegrity(const fs::path& folder, Integrity integrity) {
  if (!FolderName::ParseExact(RealPath(folder).filename().string())) return;
  const fs::path marker = folder / kDamagedMarker;
  (integrity == Integrity::kDamaged ? MakeMarker(marker) : RemoveFile(marker)).IgnoreError();
}

void RemoveOurFiles(const fs::path& folder, int members) {
  // A worker that has not heard of the failure of its save may add its shard during the first pass.
  for (int pass = 0; pass < 2; ++pass) {
    const absl::StatusOr<FolderContents> contents = FolderContents::Read(folder);
    if (!contents.ok() || contents->has_links) return;
    std::vector<std::string> names;
    if (contents->has_manifest) names.emplace_back(CheckpointIndex::kFileName);
    for (const int member : contents->shards) {
      if (member < members) names.push_back(NameOfShard(member));
    }
    if (contents->found_damaged) names.emplace_back(kDamagedMarker);
    for (const FolderContents::Marker& marker : contents->unfinished) names.push_back(marker.name);
    for (const std::string& name : names) {
      if (!IsGoneAfterRemoval(folder / name)) return;
    }
    if (Storage::Of(folder).RemoveIfEmpty(folder)) return;
  }
}

}  // namespace shardkeep
