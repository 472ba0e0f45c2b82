#pragma once

#include <memory>

#include "worker/protocol/shard_lifecycle.h"
#include "worker/state/shard.h"

namespace shardkeep {

// The shards that one worker holds in one layout.
struct ShardSet final : ShardLifecycle::State {
  ShardSet(std::shared_ptr<Shard> own_shard, std::shared_ptr<Shard> twin)
      : own(std::move(own_shard)), twin_shard(std::move(twin)) {}

  std::vector<Shard*> shards() const {
    return twin_shard ? std::vector{own.get(), twin_shard.get()} : std::vector{own.get()};
  }
  // Returns the shard of `member` in a layout of `members`, or null if it is not held here.
  Shard* Find(int members, int member) const {
    for (Shard* shard : shards()) {
      const ShardStore& store = shard->store();
      if (store.plan().members() == members && store.member() == member) return shard;
    }
    return nullptr;
  }

  bool Ready() const override { return own->prepared() && (!twin_shard || twin_shard->prepared()); }
  absl::Status Apply() override {
    for (Shard* shard : shards()) SK_RETURN_IF_ERROR(shard->Apply(nullptr, nullptr));
    return absl::OkStatus();
  }
  void Drop() override {
    for (Shard* shard : shards()) {
      shard->Drain();
      shard->Withdraw();
      shard->pending_writes().Clear();
    }
  }
  bool early() const override { return !own->store().progress().exact; }
  void RollBack() override {
    for (Shard* shard : shards()) shard->RollBack();
  }
  std::vector<int> places() const override { return owners; }
  int64_t steps() const override { return own->final_steps(); }
  // Admits the readers of a new generation. The last vote must have been settled.
  void Open(uint64_t generation) const {
    for (Shard* shard : shards()) shard->reader().Open(VersionedReader::FirstVersionOf(generation));
  }

  const std::shared_ptr<Shard> own;
  const std::shared_ptr<Shard> twin_shard;  // The copy of another member's shard, or null.
  std::vector<int> owners;  // For places(). They count all members, and not only the shard group's.
};

}  // namespace shardkeep
