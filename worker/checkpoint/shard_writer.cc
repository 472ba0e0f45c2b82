#include "worker/checkpoint/shard_writer.h"

#include <algorithm>
#include <cstring>

#include "common/checkpoint/folder.h"
#include "common/checkpoint/safetensors.h"

namespace shardkeep {
namespace {

// The loop has no early exit, so that it is vectorised.
template <typename Bits>
bool HasFullExponent(std::span<const std::byte> values, Bits exponent) {
  const std::byte* const data = values.data();
  const size_t count = values.size() / sizeof(Bits);
  Bits found = 0;
  for (size_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, data + i * sizeof(Bits), sizeof(Bits));
    found |= static_cast<Bits>((bits & exponent) == exponent);
  }
  return found != 0;
}

bool AreFinite(std::span<const std::byte> values, DType dtype) {
  if (dtype == DType::kFloat32) return !HasFullExponent<uint32_t>(values, 0x7F800000);
  return !HasFullExponent<uint16_t>(values, dtype == DType::kBFloat16 ? 0x7F80 : 0x7C00);
}

}  // namespace

ShardWriter::ShardWriter(const ModelMembers& members, int member, ShardStore& store)
    : member_(member),
      runs_(RunsOf(store, [&](int tensor) { return store.tensor(tensor).past.history.moments; })),
      tracked_(store.progress().tracked) {
  const v1::Cell& cell = members.division().cell(member);
  const std::vector<Catalog::Entry>& entries = members.catalog().entries[cell.part()];
  std::erase_if(runs_, [&](const StateRun& run) {
    return cell.shard_group() != 0 || !entries[run.tensor].first ||
           (run.range.array() == v1::Range::ARRAY_MASTERS &&
            !store.slice(run.range.bucket()).master);
  });
  std::ranges::stable_sort(runs_, std::greater<>(),
                           [](const StateRun& run) { return SizeOf(run.dtype); });
  for (const StateRun& run : runs_) {
    const Catalog::Entry& entry = entries[run.tensor];
    keys_.push_back(KeyOf(run.range.array(), members.catalog().tensors[entry.tensor].name,
                          entry.piece, run.tensor_offset));
  }
}

absl::StatusOr<v1::ShardReceipt> ShardWriter::Write(const std::filesystem::path& folder,
                                                    const Values& values) const {
  const std::string tracked = tracked_.Join();
  std::vector<StoredTensor> tensors;
  tensors.reserve(runs_.size() + 1);
  for (size_t at = 0; at < runs_.size(); ++at) {
    const StateRun& run = runs_[at];
    tensors.push_back({keys_[at], StoredName(run.dtype), {run.range.count()}, run.bytes()});
  }
  tensors.push_back(
      {kTrackedKey, StoredName(DType::kByte), {std::ssize(tracked)}, std::ssize(tracked)});
  SK_ASSIGN_OR_RETURN(FileWriter file, FileWriter::Create(folder / NameOfShard(member_)));
  const std::string header = WriteHeader(tensors);
  SK_RETURN_IF_ERROR(file.Append(BytesIn(header)));
  bool finite = true;
  for (const StateRun& run : runs_) {
    SK_ASSIGN_OR_RETURN(const std::span<const std::byte> bytes, values(run));
    if (run.range.array() == v1::Range::ARRAY_WEIGHTS && IsFloat(run.dtype)) {
      finite = finite && AreFinite(bytes, run.dtype);
    }
    SK_RETURN_IF_ERROR(file.Append(bytes));
  }
  SK_RETURN_IF_ERROR(file.Append(BytesIn(tracked)));
  SK_ASSIGN_OR_RETURN(const FileSummary summary, file.Finish());
  v1::ShardReceipt receipt;
  receipt.set_member(member_);
  receipt.set_bytes(summary.bytes);
  receipt.set_checksum(summary.checksum);
  receipt.set_finite(finite);
  return receipt;
}

CheckpointIndex IndexOfModel(const ModelSpec& spec, const ModelMembers& members) {
  const Catalog& catalog = members.catalog();
  CheckpointIndex index{.model = spec.name,
                        .level = spec.level,
                        .tensors = catalog.tensors,
                        .histories = std::vector<v1::History>(catalog.tensors.size()),
                        .pieces = catalog.pieces,
                        .prefixed = catalog.prefixed,
                        .job = members.everyone().job};
  for (int member = 0; member < members.division().size(); ++member) {
    index.parts.push_back(members.division().cell(member).part());
    index.stages.push_back(members.division().cell(member).stage());
  }
  return index;
}

void AddHistories(CheckpointIndex& index, const Catalog& catalog, int part,
                  const std::string& histories) {
  v1::Values values;
  values.ParseFromString(histories);
  const std::vector<Catalog::Entry>& entries = catalog.entries[part];
  for (int i = 0; i < values.histories_size() && i < std::ssize(entries); ++i) {
    if (entries[i].first) index.histories[entries[i].tensor] = values.histories(i);
  }
}

absl::Status PublishShards(DraftCheckpoint& draft, CheckpointIndex& index,
                           std::span<const v1::ShardReceipt> receipts) {
  for (const v1::ShardReceipt& receipt : receipts) {
    index.shards.push_back({NameOfShard(receipt.member()), receipt.bytes(), receipt.checksum()});
  }
  index.finite = std::ranges::all_of(receipts, &v1::ShardReceipt::finite);
  return draft.Publish(index);
}

}  // namespace shardkeep
