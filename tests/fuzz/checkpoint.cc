#include <fstream>

#include "absl/strings/str_split.h"
#include "common/base/temporary_directory.h"
#include "common/checkpoint/export.h"
#include "common/checkpoint/safetensors.h"
#include "tests/fuzz/targets.h"

namespace shardkeep {

std::string ValidCheckpoint() {
  const std::string tracked = WriteHeader({{"buffers/mean", "F32", {1}, 4}}) + "mean";
  const std::string manifest = R"("version":1,"model":"m","level":"os","steps":3,"exact":true,
"shards":[{"file":"s","bytes":0,"checksum":""}],
"tensors":[{"name":"w","aliases":["v"],"shape":[2,3],"strides":[1,2],"dtype":"float32",
"optimizer":"sgd","updates":3,"moments":1}]})";
  return manifest + '\0' +
         WriteHeader({{"weights/w@0", "F32", {4}, 16},
                      {"weights/w@4", "F32", {2}, 8},
                      {"moment0/w@0", "F32", {6}, 24},
                      {kTrackedKey, "U8", {std::ssize(tracked)}, std::ssize(tracked)}}) +
         std::string(48, '1') + tracked;
}

bool FuzzCheckpoint(std::span<const uint8_t> input) {
  static const TemporaryDirectory kDirectory = TemporaryDirectory::Make().value();
  const std::filesystem::path& folder = kDirectory.path();
  const std::pair<std::string, std::string> files =
      absl::StrSplit(std::string(input.begin(), input.end()), absl::MaxSplits('\0', 1));
  // Whoever crafts a checkpoint can compute this too.
  Checksum checksum;
  checksum.Add(BytesIn(files.first));
  std::ofstream(folder / CheckpointIndex::kFileName)
      << R"({"checksum": ")" << checksum.Text() << "\",\n"
      << files.first;
  std::ofstream(folder / "s") << files.second;

  const auto index = CheckpointIndex::Read(folder);
  if (!index.ok()) return false;
  VerifyFile(folder, index->shards.front()).IgnoreError();
  index->Match({{"w", {2, 3}}}).IgnoreError();
  auto reader = CheckpointReader::Open(folder, *index);
  if (!reader.ok()) return false;
  std::string element(sizeof(float), '\0');
  for (int array = v1::Range::Array_MIN; array <= v1::Range::Array_MAX; ++array) {
    reader->Read(static_cast<v1::Range::Array>(array), 0, 1, BytesIn(element)).IgnoreError();
  }
  const auto contents = ContentsOf(*reader);
  return contents.ok() && ExportModel(*contents, folder / "exported").ok();
}

}  // namespace shardkeep
