#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "tests/support/expect.h"

namespace shardkeep {

// Runs `work` for each member at once, and waits for them all.
inline void OnEach(int members, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(members);
  for (int member = 0; member < members; ++member) {
    threads.emplace_back([&work, member] { Catching([&] { work(member); }); });
  }
}

}  // namespace shardkeep
