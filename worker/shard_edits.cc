#include "worker/shard_edits.h"

#include "common/limits.h"

namespace shardkeep {

absl::Status ShardEdits::Hold(v1::Write write) {
  if (write.has_history()) {
    SK_RETURN_IF_ERROR(CheckIndex("a tensor", write.tensor(), store_.plan().tensors()));
    SK_RETURN_IF_ERROR(
        CheckRange("the number of updates", write.history().updates(), 0, kMaxElements));
    SK_RETURN_IF_ERROR(
        CheckRange("the number of moments", write.history().moments(), 0, kMaxMoments));
  } else {
    SK_RETURN_IF_ERROR(store_.Locate(write.range()).status());
  }
  held_.push_back(std::move(write));
  return absl::OkStatus();
}

absl::Status ShardEdits::Apply() {
  for (; !held_.empty(); held_.pop_front()) {
    const v1::Write& write = held_.front();
    SK_RETURN_IF_ERROR(write.has_history() ? Restart(write.tensor(), write.history())
                                           : gate_.Write(write.range(), write.values()));
    need_matching_ = need_matching_ || write.on_all_members();
  }
  return absl::OkStatus();
}

absl::Status ShardEdits::Restart(int tensor, const v1::History& history) {
  ShardStore::Tensor& kept = store_.tensor(tensor);
  kept.optimizer = history.optimizer();
  kept.history = {history.updates(), history.moments()};
  for (const ShardStore::OwnedPiece* piece : kept.pieces) {
    v1::Range range;
    range.set_bucket(piece->bucket);
    range.set_offset(piece->offset);
    range.set_count(piece->count);
    for (int moment = 0; moment < kMaxMoments; ++moment) {
      if (!store_.slice(piece->bucket).moments[moment]) continue;
      range.set_array(static_cast<v1::Range::Array>(v1::Range::ARRAY_MOMENT_0 + moment));
      SK_RETURN_IF_ERROR(gate_.Write(range, std::string(piece->count * sizeof(float), '\0')));
    }
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
