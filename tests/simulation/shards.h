// What the simulation has in place of tensors: a shard is the list of the commits that it has had.
#pragma once

#include <algorithm>
#include <functional>
#include <set>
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
  bool early() const {
    return !applied.empty() && applied.back().early && !undone.contains(applied.size());
  }
  int64_t steps() const {
    return std::ranges::count(applied, false, &Attempt::flush) - std::ssize(undone);
  }

  int member;
  Commits applied;
  std::set<size_t> undone = {};  // The numbers of those that have been rolled back.
  Attempt buffer = {};           // It holds the last attempt until that is dropped.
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
    for (Copy& copy : copies) copy = {copy.member, copy.applied, copy.undone};
  }
  bool early() const override { return copies.front().early(); }
  void RollBack() override {
    for (Copy& copy : copies) copy.undone.insert(copy.applied.size());
  }
  int64_t steps() const override { return live_steps() - (early() ? 1 : 0); }
  std::vector<int> places() const override {
    std::vector<int> owners(copies.size());
    std::ranges::transform(copies, owners.begin(), &Copy::member);
    return owners;
  }

  const Commits& own() const { return copies.front().applied; }
  int64_t live_steps() const { return copies.front().steps(); }

  v1::Layout layout;
  std::vector<Copy> copies;  // Its own, and then any twin shard.
  std::function<void(const Commits&)> on_applied;
};

}  // namespace shardkeep::simulation
