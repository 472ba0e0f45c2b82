#pragma once

#include <memory>

#include "worker/custody.h"
#include "worker/shard.h"

namespace shardkeep {

// The shards that one worker holds in one layout.
struct Holding final : Custody::State {
  Holding(std::shared_ptr<Shard> own_shard, std::shared_ptr<Shard> wards_shard)
      : own(std::move(own_shard)), ward(std::move(wards_shard)) {}

  std::vector<Shard*> shards() const {
    return ward ? std::vector{own.get(), ward.get()} : std::vector{own.get()};
  }
  // Null if it has no copy of that share.
  Shard* Find(int members, int member) const {
    for (Shard* shard : shards()) {
      const ShardStore& store = shard->store();
      if (store.plan().members() == members && store.member() == member) return shard;
    }
    return nullptr;
  }

  bool Ready() const override { return own->prepared() && (!ward || ward->prepared()); }
  absl::Status Apply() override {
    for (Shard* shard : shards()) SK_RETURN_IF_ERROR(shard->Apply(nullptr, nullptr));
    return absl::OkStatus();
  }
  void Drop() override {
    for (Shard* shard : shards()) {
      shard->Drain();
      shard->Withdraw();
      shard->edits().Clear();
    }
  }
  // Lets readers in, once the last vote is settled.
  void Open(uint64_t generation) const {
    for (Shard* shard : shards()) shard->gate().Open(ShardGate::FirstVersionOf(generation));
  }

  const std::shared_ptr<Shard> own;
  const std::shared_ptr<Shard> ward;  // Null without twins.
};

}  // namespace shardkeep
