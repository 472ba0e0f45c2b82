#include "worker/state/pending_writes.h"

#include <algorithm>

#include "common/base/limits.h"

namespace shardkeep {

absl::Status PendingWrites::Check(const v1::Write& write) {
  if (!write.has_history()) return store_.Locate(write.range()).status();
  SK_RETURN_IF_ERROR(CheckIndex("a tensor", write.tensor(), store_.plan().tensors()));
  SK_RETURN_IF_ERROR(
      CheckRange("the number of updates", write.history().updates(), 0, kMaxElements));
  return CheckRange("the number of moments", write.history().moments(), 0, kMaxMoments);
}

absl::Status PendingWrites::Hold(v1::Write write) {
  SK_RETURN_IF_ERROR(Check(write));
  held_.push_back(std::move(write));
  return absl::OkStatus();
}

absl::Status PendingWrites::Propose(v1::Write write) {
  SK_RETURN_IF_ERROR(Check(write));
  proposed_.push_back(std::move(write));
  return absl::OkStatus();
}

absl::Status PendingWrites::Reserve() {
  for (const Writes* kind : writes()) {
    for (const v1::Write& write : *kind) {
      if (write.has_history()) {
        store_.tensor(write.tensor()).written = ShardStore::Past::From(write.history());
      } else {
        SK_RETURN_IF_ERROR(
            reader_.Reserve(write.range(), std::as_bytes(std::span(write.values()))));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status PendingWrites::Apply() {
  for (Writes* kind : {&held_, &proposed_}) {
    for (; !kind->empty(); kind->pop_front()) {
      const v1::Write& write = kind->front();
      SK_RETURN_IF_ERROR(
          write.has_history()
              ? Restart(write.tensor(), write.history())
              : reader_.Write(write.range(), std::as_bytes(std::span(write.values()))));
    }
  }
  return absl::OkStatus();
}

void PendingWrites::Withdraw() {
  proposed_.clear();
  for (int tensor = 0; tensor < store_.plan().tensors(); ++tensor) {
    store_.tensor(tensor).written.reset();
  }
}

void PendingWrites::Clear() {
  held_.clear();
  Withdraw();
}

std::set<int> PendingWrites::Buckets() const {
  std::set<int> buckets;
  for (const Writes* kind : writes()) {
    for (const v1::Write& write : *kind) {
      if (!write.has_history()) {
        buckets.insert(write.range().bucket());
        continue;
      }
      for (const auto* piece : store_.tensor(write.tensor()).pieces) buckets.insert(piece->bucket);
    }
  }
  return buckets;
}

bool PendingWrites::need_matching() const {
  return std::ranges::any_of(held_, &v1::Write::on_all_members);
}

absl::Status PendingWrites::Restart(int tensor, const v1::History& history) {
  ShardStore::Tensor& kept = store_.tensor(tensor);
  kept.past = ShardStore::Past::From(history);
  kept.written.reset();
  for (const ShardStore::OwnedPiece* piece : kept.pieces) {
    v1::Range range;
    range.set_bucket(piece->bucket);
    range.set_offset(piece->offset);
    range.set_count(piece->count);
    for (int moment = 0; moment < kMaxMoments; ++moment) {
      if (!store_.slice(piece->bucket).moments[moment]) continue;
      range.set_array(static_cast<v1::Range::Array>(v1::Range::ARRAY_MOMENT_0 + moment));
      SK_RETURN_IF_ERROR(
          reader_.Write(range, std::vector<std::byte>(piece->count * sizeof(float))));
    }
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
