#include "worker/checkpoint/writer.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/clock.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/safetensors.h"

namespace shardkeep {
namespace {

// A member's report is this mark and an error message, or else a summary of what it has written.
constexpr char kFailed = '!';

std::string NameOfShard(int member) {
  return absl::StrCat("shard-", absl::Dec(member, absl::kZeroPad5), ".safetensors");
}

std::string ReportOf(const absl::Status& failure) {
  return kFailed + std::string(failure.message());
}

absl::StatusOr<FileSummary> WriteShard(const CheckpointWriter& writer) {
  const std::string tracked = writer.tracked.Join();
  std::vector<StoredTensor> tensors;
  for (const StateRun& run : writer.snapshot->runs()) {
    const Catalog::Entry& entry = writer.entries[run.tensor];
    const std::string& name = writer.index.tensors[entry.tensor].name;
    tensors.push_back({KeyOf(run.range.array(), name, entry.piece, run.tensor_offset),
                       StoredName(run.dtype),
                       {run.range.count()},
                       run.bytes()});
  }
  tensors.push_back(
      {kTrackedKey, StoredName(DType::kByte), {std::ssize(tracked)}, std::ssize(tracked)});
  SK_ASSIGN_OR_RETURN(FileWriter file,
                      FileWriter::Create(writer.folder / NameOfShard(writer.group.self)));
  const std::string header = WriteHeader(tensors);
  SK_RETURN_IF_ERROR(file.Append(BytesIn(header)));
  for (size_t run = 0; run < writer.snapshot->runs().size(); ++run) {
    SK_ASSIGN_OR_RETURN(const auto values, writer.snapshot->Next());
    SK_RETURN_IF_ERROR(file.Append(values));
  }
  SK_RETURN_IF_ERROR(file.Append(BytesIn(tracked)));
  return file.Finish();
}

// Returns all members' reports, or the first failure among them.
absl::StatusOr<std::vector<std::string>> GatherReports(const CheckpointWriter& writer,
                                                       absl::string_view topic,
                                                       std::string report) {
  const PeerGroup& group = writer.group;
  PeerClient peers(group.credentials);
  const std::stop_callback abort(writer.stop, [&] { peers.Abort(); });
  v1::AllGatherRequest request;
  request.set_job(group.job);
  request.set_key(absl::StrCat(topic, "/", ToWire(group.model), "/", ToWire(group.generation), "/",
                               writer.folder.filename().string()));
  request.set_members(static_cast<int>(group.ranks.size()));
  request.set_member(group.self);
  request.set_value(std::move(report));
  for (const Deadline deadline(group.timeout); !deadline.passed();) {
    const auto response = peers.Call(group.addresses[0], request, deadline.left());
    SK_RETURN_IF_ERROR(group.Explain(0, "finish the checkpoint", response.status()));
    for (const std::string& value : response->values()) {
      if (value.starts_with(kFailed)) return Unavailable(value.substr(1));
    }
    if (response->missing().empty()) {
      return std::vector(response->values().begin(), response->values().end());
    }
  }
  return TimedOut("some rank has not written its shard within ",
                  absl::FormatDuration(group.timeout), ". Use a faster disk, or raise --timeout.");
}

absl::Status Complete(CheckpointWriter& writer, const std::vector<std::string>& reports) {
  for (const std::string& report : reports) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(report, ' ');
    FileSummary shard{NameOfShard(static_cast<int>(writer.index.shards.size())), 0, parts.second};
    if (!absl::SimpleAtoi(parts.first, &shard.bytes) ||
        !SizeOfFile(writer.folder / shard.name).ok()) {
      return Unavailable("the first rank cannot see ", (writer.folder / shard.name).string(),
                         ". Save into a directory that all hosts share.");
    }
    writer.index.shards.push_back(std::move(shard));
  }
  SK_RETURN_IF_ERROR(writer.index.Write(writer.folder));
  return PublishCheckpoint(writer.folder, writer.keep_last);
}

}  // namespace

absl::Status CheckpointWriter::Write() {
  std::error_code ignored;
  // On another host the first member's folder may not show yet.
  if (group.self != 0 && !stop.stop_requested())
    std::filesystem::create_directories(folder, ignored);
  const absl::StatusOr<FileSummary> shard = WriteShard(*this);
  snapshot->Abandon();
  snapshot = nullptr;
  if (shard.ok()) bytes_written = shard->bytes;
  const auto reports = GatherReports(
      *this, "shards",
      shard.ok() ? absl::StrCat(shard->bytes, " ", shard->checksum) : ReportOf(shard.status()));
  absl::Status status = reports.status();
  if (group.self == 0 && status.ok()) status = Complete(*this, *reports);
  if (group.self == 0 && !status.ok()) std::filesystem::remove_all(folder, ignored);
  if (absl::IsAborted(status) || absl::IsDeadlineExceeded(status)) return status;
  const absl::Status shared =
      GatherReports(*this, "manifest", status.ok() ? "" : ReportOf(status)).status();
  return status.ok() ? shared : status;
}

}  // namespace shardkeep
