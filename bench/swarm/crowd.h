#pragma once

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "common/base/clock.h"

namespace shardkeep {

inline constexpr absl::Duration kSwarmTimeout = absl::Minutes(1);

// Ends the program after a failure, since the other members would wait in vain.
inline void Require(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "swarm: %s\n", status.ToString().c_str());
  std::_Exit(1);
}

// Lets all members do something at once, each on a thread. Returns the seconds that the last took.
inline double AllAtOnce(int members, const std::function<absl::Status(int)>& action) {
  absl::Notification start;
  std::vector<int64_t> ends(members);
  std::vector<std::thread> threads;
  threads.reserve(members);
  for (int member = 0; member < members; ++member) {
    threads.emplace_back([&, member] {
      start.WaitForNotification();
      Require(action(member));
      ends[member] = NowNs();
    });
  }
  const int64_t start_ns = NowNs();
  start.Notify();
  for (std::thread& thread : threads) thread.join();
  return static_cast<double>(*std::ranges::max_element(ends) - start_ns) * 1e-9;
}

}  // namespace shardkeep
