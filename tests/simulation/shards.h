// What the simulation has in place of tensors: a shard is the list of the commits that it has had.
#pragma once

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <vector>

#include "worker/protocol/shard_lifecycle.h"

namespace shardkeep::simulation {

inline void Require(bool kept, const char* rule) {
  if (!kept) throw std::runtime_error(rule);
}

// One attempt at a commit. Each has a gradient of its own.
struct Attempt {
  bool operator==(const Attempt&) const = default;

  uint64_t generation = 0;
  size_t number = 0;
  bool flush = false;
  bool early = false;
};
using Commits = std::vector<Attempt>;

struct Copy {
  int member;
  Commits applied;
  Attempt buffer = {};  // It holds the last attempt until that is dropped.
  bool prepared = false;
};

struct Shards final : ShardLifecycle::State {
  bool Ready() const override { return std::ranges::all_of(copies, &Copy::prepared); }
  absl::Status Apply() override {
    for (Copy& copy : copies) {
      copy.applied.push_back(copy.buffer);
      copy.prepared = false;
      on_applied(copy.applied);
    }
    return absl::OkStatus();
  }
  void Drop() override {
    for (Copy& copy : copies) copy = {copy.member, copy.applied};
  }
  int64_t steps() const override { return std::ranges::count(own(), false, &Attempt::flush); }
  std::vector<int> places() const override {
    std::vector<int> owners(copies.size());
    std::ranges::transform(copies, owners.begin(), &Copy::member);
    return owners;
  }

  const Commits& own() const { return copies.front().applied; }
  bool exact() const { return own().empty() || !own().back().early; }

  v1::Layout layout;
  std::vector<Copy> copies;  // Its own, and then any twin shard.
  std::function<void(const Commits&)> on_applied;
};

}  // namespace shardkeep::simulation
