#include "worker/checkpoint/direct_save.h"

#include "common/base/limits.h"
#include "common/checkpoint/directory.h"
#include "worker/checkpoint/destinations.h"
#include "worker/checkpoint/shard_writer.h"

namespace shardkeep {
namespace {

// A reader is opened a moment after its shard has drained.
constexpr absl::Duration kWaitForVersion = absl::Seconds(5);

v1::Lineage KnownLineage(const ModelMembers& members) {
  return LineageTable::Get().Find(LineageTable::Key::Of(members.everyone()));
}

// Returns the receipts in the members' order.
absl::StatusOr<std::vector<v1::ShardReceipt>> ParseReceipts(const std::vector<std::string>& texts,
                                                            int members) {
  std::vector<v1::ShardReceipt> receipts(members);
  for (const std::string& text : texts) {
    v1::ShardReceipt receipt;
    if (!receipt.ParseFromString(text)) return absl::InternalError("a receipt is garbled.");
    SK_RETURN_IF_ERROR(CheckIndex("the member of a receipt", receipt.member(), members));
    receipts[receipt.member()] = receipt;
  }
  for (int member = 0; member < members; ++member) {
    if (!receipts[member].has_contents()) return Refused("shard ", member, " was not written.");
    const int64_t steps = receipts[member].contents().steps();
    if (steps == receipts[0].contents().steps()) continue;
    return Refused("shard ", member, " is of step ", steps, ", and shard 0 of step ",
                   receipts[0].contents().steps(), ".");
  }
  return receipts;
}

}  // namespace

DirectSave::DirectSave(const WorkerOptions& options, const ModelSpec& spec,
                       const ModelMembers& members)
    : options_(options), spec_(spec), members_(members) {}

DirectSave::~DirectSave() = default;

absl::StatusOr<std::string> DirectSave::Begin(const std::string& directory, int64_t steps) {
  draft_ = nullptr;
  const uint64_t run = KnownLineage(members_).run();
  // Other jobs are no obstacle, since this deletes no checkpoint. The lock protects the draft.
  SK_ASSIGN_OR_RETURN(
      lock_, DirectoryLock::Join(directory, LockOwnerOf(options_, run != 0 ? run : RandomId())));
  SK_ASSIGN_OR_RETURN(draft_, DraftCheckpoint::Begin(*lock_, steps));
  return draft_->folder().string();
}

absl::StatusOr<std::string> DirectSave::Write(const std::string& folder, int member,
                                              std::shared_ptr<Shard> shard,
                                              ShardVersion version) const {
  const Division& division = members_.division();
  SK_RETURN_IF_ERROR(CheckIndex("the member", member, division.size()));
  SK_ASSIGN_OR_RETURN(const v1::Values histories,
                      shard->reader().Histories(version, kWaitForVersion));
  SK_RETURN_IF_ERROR(DraftCheckpoint::AwaitVisible(folder));
  // The owner may have died while it was writing this shard.
  RemoveFile(std::filesystem::path(folder) / NameOfShard(member)).IgnoreError();
  // The shard no longer changes, so it is read in place, without the memory that a snapshot takes.
  std::vector<std::byte> buffer(kMaxRangeElements * sizeof(float));
  const auto read = [&](const StateRun& run) -> absl::StatusOr<std::span<const std::byte>> {
    const std::span<std::byte> values = std::span(buffer).first(run.bytes());
    SK_RETURN_IF_ERROR(shard->reader().Read(version, run.range, absl::ZeroDuration(), values));
    return values;
  };
  SK_ASSIGN_OR_RETURN(v1::ShardReceipt receipt,
                      ShardWriter(members_, member, shard->store()).Write(folder, read));
  v1::ShardReceipt::Contents& contents = *receipt.mutable_contents();
  contents.set_model(spec_.name);
  contents.set_level(std::string(NameOf(spec_.level)));
  contents.set_steps(shard->store().progress().steps);
  contents.set_exact(shard->store().progress().exact);
  *contents.mutable_lineage() = KnownLineage(members_);
  if (division.leaders()[division.cell(member).part()] == member) {
    contents.set_histories(histories.SerializeAsString());
  }
  return receipt.SerializeAsString();
}

absl::StatusOr<std::string> DirectSave::Finish(const std::string& folder,
                                               const std::vector<std::string>& receipts) {
  if (!draft_ || draft_->folder() != folder) return Refused(folder, " has not been begun here.");
  const Division& division = members_.division();
  SK_ASSIGN_OR_RETURN(const auto shards, ParseReceipts(receipts, division.size()));
  // As in any save, the model is named as its first member has it.
  CheckpointIndex index = IndexOfModel(spec_, members_);
  index.model = shards[0].contents().model();
  index.steps = shards[0].contents().steps();
  SK_ASSIGN_OR_RETURN(index.level, ParseLevel(shards[0].contents().level()));
  for (const v1::ShardReceipt& shard : shards) {
    index.exact = index.exact && shard.contents().exact();
    if (index.lineage.run() == 0) index.lineage = shard.contents().lineage();
  }
  if (index.lineage.run() == 0) index.lineage.set_run(lock_->run());
  for (int part = 0; part < division.parts(); ++part) {
    AddHistories(index, members_.catalog(), part,
                 shards[division.leaders()[part]].contents().histories());
  }
  SK_RETURN_IF_ERROR(PublishShards(*draft_, index, shards));
  draft_ = nullptr;
  lock_ = nullptr;
  return folder;
}

DirectSave::Newest DirectSave::FindNewest(const std::string& directory) const {
  const v1::Lineage lineage = KnownLineage(members_);
  const auto stored = ListCheckpoints(directory);
  if (!stored.ok()) return {};
  for (const StoredCheckpoint& checkpoint : *stored) {
    if (!checkpoint.index.ok()) continue;
    const bool own = checkpoint.index->IsInLineage(lineage);
    if ((own || checkpoint.index->model == spec_.name) && CheckLooksWhole(checkpoint).ok()) {
      return {checkpoint.path.string(), checkpoint.index->steps, own};
    }
  }
  return {};
}

}  // namespace shardkeep
