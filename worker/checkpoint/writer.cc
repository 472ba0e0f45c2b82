#include "worker/checkpoint/writer.h"

#include "absl/time/clock.h"
#include "common/base/clock.h"
#include "common/checkpoint/retention.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

// Returns what each member has sent, or else the first failure that `check` finds among that.
template <typename Message>
absl::StatusOr<std::vector<Message>> Gather(const CheckpointWriter& writer, absl::string_view topic,
                                            const Message& own,
                                            absl::Status (*check)(const Message&)) {
  const PeerGroup& group = writer.group;
  PeerClient peers(group.credentials);
  const std::stop_callback abort(writer.stop, [&] { peers.Abort(); });
  v1::AllGatherRequest request;
  request.set_job(group.job);
  request.set_key(absl::StrCat(topic, "/", ToWire(group.model), "/", writer.key));
  request.set_members(static_cast<int>(group.ranks.size()));
  request.set_member(group.self);
  request.set_value(own.SerializeAsString());
  for (const Deadline deadline(group.timeout); !deadline.passed();) {
    const auto response = peers.Call(group.addresses[0], request, deadline.left());
    SK_RETURN_IF_ERROR(group.Explain(0, "finish the checkpoint", response.status()));
    std::vector<Message> messages;
    for (const std::string& value : response->values()) {
      Message& message = messages.emplace_back();
      if (!message.ParseFromString(value)) return absl::InternalError("a receipt is garbled.");
      SK_RETURN_IF_ERROR(check(message));
    }
    if (response->missing().empty()) return messages;
  }
  return TimedOut("some rank has not written its shard within ",
                  absl::FormatDuration(group.timeout), ". Use a faster disk, or raise --timeout.");
}

absl::StatusOr<std::vector<v1::ShardReceipt>> GatherReceipts(
    const CheckpointWriter& writer, absl::string_view topic,
    const absl::StatusOr<v1::ShardReceipt>& own) {
  v1::ShardReceipt sent = own.value_or(v1::ShardReceipt());
  if (!own.ok()) sent.set_failure(ToProto(own.status()).message());
  return Gather<v1::ShardReceipt>(writer, topic, sent, [](const v1::ShardReceipt& receipt) {
    return receipt.failure().empty() ? absl::OkStatus() : Unavailable(receipt.failure());
  });
}

absl::Status OpenFolder(CheckpointWriter& writer, Destinations& destinations,
                        const std::string& directory) {
  v1::Decision own;
  if (writer.group.self == 0) {
    if (auto draft = destinations.BeginDraft(directory, writer.index); draft.ok()) {
      writer.draft = *std::move(draft);
      own.set_announcement(writer.draft->folder());
    } else {
      *own.mutable_refusal() = ToProto(draft.status());
    }
  }
  const auto check = [](const v1::Decision& one) {
    return one.has_refusal() ? FromProto(one.refusal()) : absl::OkStatus();
  };
  SK_ASSIGN_OR_RETURN(const auto all, Gather<v1::Decision>(writer, "folder", own, check));
  writer.folder = all.front().announcement();
  if (writer.group.self + 1 == std::ssize(all)) destinations.JoinLock(directory, writer.index);
  return absl::OkStatus();
}

absl::StatusOr<v1::ShardReceipt> WriteOwnShard(const CheckpointWriter& writer) {
  SK_RETURN_IF_ERROR(DraftCheckpoint::AwaitVisible(writer.folder, writer.stop));
  return writer.shard.Write(writer.folder,
                            [&](const StateRun&) { return writer.snapshot->Next(); });
}

}  // namespace

absl::Status CheckpointWriter::Write(Destinations& destinations, const std::string& directory,
                                     absl::Duration delay) {
  const absl::Status opened = OpenFolder(*this, destinations, directory);
  absl::SleepFor(delay);
  const absl::StatusOr<v1::ShardReceipt> own = opened.ok() ? WriteOwnShard(*this) : opened;
  snapshot->Abandon();
  snapshot = nullptr;
  if (!opened.ok()) draft = nullptr;
  SK_RETURN_IF_ERROR(opened);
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
