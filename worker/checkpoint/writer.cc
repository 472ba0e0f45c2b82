#include "worker/checkpoint/writer.h"

#include "common/base/clock.h"
#include "common/checkpoint/retention.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

// Returns all members' receipts, or the first failure among them.
absl::StatusOr<std::vector<v1::ShardReceipt>> GatherReceipts(
    const CheckpointWriter& writer, absl::string_view topic,
    const absl::StatusOr<v1::ShardReceipt>& own) {
  v1::ShardReceipt sent = own.value_or(v1::ShardReceipt());
  if (!own.ok()) sent.set_failure(ToProto(own.status()).message());
  const PeerGroup& group = writer.group;
  PeerClient peers(group.credentials);
  const std::stop_callback abort(writer.stop, [&] { peers.Abort(); });
  v1::AllGatherRequest request;
  request.set_job(group.job);
  request.set_key(absl::StrCat(topic, "/", ToWire(group.model), "/", ToWire(group.generation), "/",
                               writer.folder.filename().string()));
  request.set_members(static_cast<int>(group.ranks.size()));
  request.set_member(group.self);
  request.set_value(sent.SerializeAsString());
  for (const Deadline deadline(group.timeout); !deadline.passed();) {
    const auto response = peers.Call(group.addresses[0], request, deadline.left());
    SK_RETURN_IF_ERROR(group.Explain(0, "finish the checkpoint", response.status()));
    std::vector<v1::ShardReceipt> receipts;
    for (const std::string& value : response->values()) {
      v1::ShardReceipt& receipt = receipts.emplace_back();
      if (!receipt.ParseFromString(value)) return absl::InternalError("a receipt is garbled.");
      if (!receipt.failure().empty()) return Unavailable(receipt.failure());
    }
    if (response->missing().empty()) return receipts;
  }
  return TimedOut("some rank has not written its shard within ",
                  absl::FormatDuration(group.timeout), ". Use a faster disk, or raise --timeout.");
}

absl::StatusOr<v1::ShardReceipt> WriteOwnShard(const CheckpointWriter& writer) {
  SK_RETURN_IF_ERROR(DraftCheckpoint::AwaitVisible(writer.folder, writer.stop));
  return writer.shard.Write(writer.folder,
                            [&](const StateRun&) { return writer.snapshot->Next(); });
}

}  // namespace

absl::Status CheckpointWriter::Write() {
  const absl::StatusOr<v1::ShardReceipt> own = WriteOwnShard(*this);
  snapshot->Abandon();
  snapshot = nullptr;
  if (own.ok()) bytes_written = own->bytes();
  const auto receipts = GatherReceipts(*this, "shards", own);
  absl::Status status = receipts.status();
  if (draft && status.ok()) status = PublishShards(*draft, index, *receipts);
  if (draft && status.ok()) Prune(folder.parent_path(), index, keep_last);
  draft = nullptr;
  if (absl::IsAborted(status) || absl::IsDeadlineExceeded(status)) return status;
  const absl::Status shared =
      GatherReceipts(*this, "manifest", status.ok() ? own : status).status();
  return status.ok() ? shared : status;
}

}  // namespace shardkeep
