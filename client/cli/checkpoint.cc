#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/say.h"
#include "client/feed.h"
#include "common/base/clock.h"
#include "common/base/paths.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/export.h"
#include "common/checkpoint/folder.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;
using Folders = std::vector<fs::path>;
using Json = nlohmann::ordered_json;

// Reads the index and verifies the shards. The error names every damaged shard.
absl::StatusOr<CheckpointIndex> Verified(const fs::path& folder) {
  SK_ASSIGN_OR_RETURN(CheckpointIndex index, CheckpointIndex::Read(folder));
  std::vector<std::string> faults;
  for (const FileSummary& shard : index.shards) {
    absl::Status status = VerifyFile(folder, shard);
    if (!status.ok() && !absl::IsDataLoss(status)) return status;
    if (!status.ok()) faults.emplace_back(status.message());
  }
  RecordIntegrity(folder, faults.empty() ? Integrity::kIntact : Integrity::kDamaged);
  if (faults.empty()) return index;
  return Damaged(absl::StrJoin(faults, "; "));
}

Json Describe(const fs::path& folder, const CheckpointIndex& index) {
  int64_t parameters = 0;
  int64_t bytes = 0;
  Json tensors = Json::array();
  for (size_t i = 0; i < index.tensors.size(); ++i) {
    const TensorSpec& tensor = index.tensors[i];
    parameters += tensor.parameters();
    tensors.push_back({{"name", tensor.name},
                       {"shape", tensor.shape},
                       {"dtype", std::string(NameOf(tensor.dtype))},
                       {"optimizer", index.histories[i].optimizer()},
                       {"updates", index.histories[i].updates()}});
  }
  for (const FileSummary& shard : index.shards) bytes += shard.bytes;
  return {{"path", folder.string()},
          {"version", index.version()},
          {"model", index.model},
          {"steps", index.steps},
          {"finite", index.finite ? Json(*index.finite) : Json()},
          {"level", std::string(NameOf(index.level))},
          {"shards", index.shards.size()},
          {"parameters", parameters},
          {"bytes", bytes},
          {"tensors", tensors}};
}

void Print(const Json& checkpoint, bool with_tensors) {
  const auto text = [](const Json& value) { return value.get<std::string>(); };
  const auto number = [&](const char* key) { return checkpoint[key].get<int64_t>(); };
  absl::PrintF("%s\n  \"%s\" at step %d: %d parameters, level %s, %d shard(s) of %.4g MiB in all\n",
               text(checkpoint["path"]), text(checkpoint["model"]), number("steps"),
               number("parameters"), text(checkpoint["level"]), number("shards"),
               static_cast<double>(number("bytes")) / (1 << 20));
  if (checkpoint["finite"] == false) absl::PrintF("  Some of its weights are not finite.\n");
  for (size_t i = 0; with_tensors && i < checkpoint["tensors"].size(); ++i) {
    const Json& tensor = checkpoint["tensors"][i];
    const std::string optimizer = text(tensor["optimizer"]);
    absl::PrintF("    %-40s %-9s %-18s %s\n", text(tensor["name"]), text(tensor["dtype"]),
                 tensor["shape"].dump(),
                 optimizer.empty()
                     ? "not trained"
                     : absl::StrCat(tensor["updates"].dump(), " updates by ", optimizer));
  }
}

bool Inspect(const Folders& folders, bool json) {
  Json all = Json::array();
  for (const fs::path& folder : folders) {
    const auto index = CheckpointIndex::Read(folder);
    index.ok() ? all.push_back(Describe(folder, *index)) : Say(index.status().message());
  }
  if (json) std::cout << all.dump(2, ' ', false, Json::error_handler_t::replace) << "\n";
  for (size_t i = 0; !json && i < all.size(); ++i) Print(all[i], /*with_tensors=*/i == 0);
  return all.size() == folders.size();
}

bool Verify(const Folders& folders) {
  bool whole = true;
  for (const fs::path& folder : folders) {
    const absl::Status status = Verified(folder).status();
    status.ok() ? void(std::cout << folder.string() << " is whole" << std::endl)
                : Say(status.message());
    whole = whole && status.ok();
  }
  return whole;
}

absl::Status WriteModel(std::vector<ExportedTensor> contents, int64_t steps,
                        const std::string& given, const ExportOptions& options) {
  SK_ASSIGN_OR_RETURN(fs::path output, WholePath(given));
  std::error_code ignored;
  const bool may_be_file = output.extension() == ".safetensors" ||
                           (!IsUrl(given) && options.shard_bytes == ExportOptions().shard_bytes);
  const bool is_folder = !may_be_file || fs::is_directory(output, ignored) || given.ends_with('/');
  if (is_folder) output /= "model.safetensors";
  SK_RETURN_IF_ERROR(Storage::Of(output).EnsureFolder(output.parent_path()));
  SK_ASSIGN_OR_RETURN(output, ExportModel(std::move(contents), output, options));
  std::cout << "wrote step " << steps << " to " << output.string() << "\n";
  return absl::OkStatus();
}

absl::Status ExportNewest(const Folders& folders, const std::string& output,
                          const ExportOptions& options) {
  for (const fs::path& folder : folders) {
    absl::StatusOr<CheckpointIndex> index = Verified(folder);
    if (absl::IsDataLoss(index.status())) {
      Say(absl::StrCat("passing over a damaged checkpoint: ", index.status().message()));
      continue;
    }
    SK_RETURN_IF_ERROR(index.status());
    SK_ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder, *std::move(index)));
    SK_ASSIGN_OR_RETURN(std::vector<ExportedTensor> contents, ContentsOf(reader));
    return WriteModel(std::move(contents), reader.index().steps, output, options);
  }
  return Damaged("no checkpoint there is whole. Restore its files.");
}

absl::Status ExportPinned(Feed& feed, int64_t steps, const std::string& output,
                          const ExportOptions& options) {
  std::vector<ExportedTensor> contents;
  for (int index = 0; index < std::ssize(feed.tensors()); ++index) {
    const FeedTensor& tensor = feed.tensors()[index];
    const auto read = [&feed, index]() -> absl::StatusOr<std::string> {
      SK_ASSIGN_OR_RETURN(auto updates, feed.Read(index, Feed::Wanted::kAll, /*most_bytes=*/0));
      return std::move(updates.front().values);
    };
    for (const std::string& name : tensor.names) {
      contents.push_back({{name, tensor.dtype, tensor.shape, tensor.bytes}, tensor.buffer, read});
    }
  }
  return WriteModel(std::move(contents), steps, output, options);
}

absl::Status ExportLive(const FeedOptions& source, const std::string& output,
                        const ExportOptions& options) {
  SK_ASSIGN_OR_RETURN(const std::unique_ptr<Feed> feed, Feed::Subscribe(source));
  absl::Status status = Aborted();
  for (const Deadline deadline(source.timeout); absl::IsAborted(status) && !deadline.passed();) {
    SK_ASSIGN_OR_RETURN(const int64_t steps, feed->Pin());
    status = ExportPinned(*feed, steps, output, options);
  }
  if (status.ok() && !feed->has_buffers()) {
    Say("the file has only parameters, since the job's loop does not commit the model's buffers.");
  }
  return status;
}

absl::StatusOr<Folders> FoldersAt(const std::string& given) {
  SK_ASSIGN_OR_RETURN(const fs::path path, IsUrl(given) ? WholePath(given) : given);
  if (IsCheckpoint(path)) return Folders{path};
  SK_ASSIGN_OR_RETURN(const std::vector<StoredCheckpoint> stored, ListCheckpoints(path));
  if (stored.empty()) return Invalid("there is no checkpoint in ", path.string(), ".");
  Folders folders(stored.size());
  std::ranges::transform(stored, folders.begin(), &StoredCheckpoint::path);
  return folders;
}

}  // namespace

CheckpointCommand::CheckpointCommand(Flags& flags)
    : inspect_(flags.AddSubcommand("inspect", "List checkpoints, and the newest one's tensors")),
      verify_(flags.AddSubcommand("verify", "Check every file against its manifest")),
      export_(flags.AddSubcommand("export", "Write the newest one's model as safetensors")) {
  for (Flags* command : {&inspect_, &verify_, &export_}) {
    command->Add({"DIR", "A checkpoint, or a directory of them", "", command != &export_},
                 directory_);
  }
  inspect_.AddSwitch({"--json", "Print JSON, the newest first"}, json_);
  export_.Add({"OUTPUT,-o,--output", "A file or a folder; by default DIR/model.safetensors"},
              output_);
  export_.Add({"--dtype", "The type to cast the weights to; by default each keeps its own"}, dtype_,
              {"float32", "bfloat16", "float16"});
  export_.Add(
      {"--shard-gb", "Write files of up to so many gigabytes, and their index; 0 is one file"},
      shard_gigabytes_, 0.0, 1e6);
  export_.AddSwitch({"--live", "Take a running job's weights, in place of DIR"}, live_);
  export_.Add({"--model", "With --live: the model's name, if the job has several"}, model_);
  target_.AddTo(export_);
}

int CheckpointCommand::Run() const {
  if (export_.chosen()) return ReportOutcome(Export());
  const absl::StatusOr<Folders> folders = FoldersAt(directory_);
  if (!folders.ok()) return ReportOutcome(folders.status());
  return (inspect_.chosen() ? Inspect(*folders, json_) : Verify(*folders)) ? 0 : 1;
}

absl::Status CheckpointCommand::Export() const {
  ExportOptions options{.shard_bytes = static_cast<int64_t>(std::ceil(shard_gigabytes_ * 1e9))};
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (dtype_ == NameOf(dtype)) options.dtype = dtype;
  }
  const std::string& output = output_.empty() ? directory_ : output_;
  if (live_ ? directory_.empty() == output_.empty() : directory_.empty()) {
    return Invalid("give either DIR and perhaps OUTPUT, or --live and OUTPUT.");
  }
  if (!live_) {
    SK_ASSIGN_OR_RETURN(const Folders folders, FoldersAt(directory_));
    return ExportNewest(folders, output, options);
  }
  SK_ASSIGN_OR_RETURN(Credentials credentials, target_.credentials.Load());
  return ExportLive({.coordinator = target_.coordinator,
                     .job = target_.job,
                     .model = model_,
                     .credentials = std::make_shared<Credentials>(std::move(credentials))},
                    output, options);
}

}  // namespace shardkeep
