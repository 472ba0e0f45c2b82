// Runs one function for each member of a group, on any implementation of Device and Communicator.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>

#include "tests/support/fake_gpu/world.h"
#include "worker/collectives/topology.h"

namespace shardkeep {

struct Platform {
  enum class Kind { kCpu, kFakeGpu, kRealGpu };

  std::string name;
  Kind kind = Kind::kCpu;
  // A letter for each member. On CPUs, members with the same letter share memory.
  std::string hosts = "aaa";
  bool forks = false;  // Members are processes, and not threads.
  fake::Timing timing = fake::Timing::kRandom;
};

inline void PrintTo(const Platform& platform, std::ostream* out) { *out << platform.name; }

std::vector<Platform> CpuPlatforms();
std::vector<Platform> FakeGpuPlatforms();
// Several ranks share the first GPU, each as a host of its own.
Platform RealGpuPlatform();
// The last platform is included only if $SHARDKEEP_TEST_GPU is set.
std::vector<Platform> AllPlatforms();

// One member's view of a run.
class Member final : public Rendezvous {
 public:
  Member(const Platform& platform, int index, int count, std::string directory, fake::World* world);

  // Connects communicators with the other members, afresh at each call.
  std::vector<std::unique_ptr<Communicator>> Connect(int count = 1,
                                                     absl::Duration timeout = absl::Seconds(60));
  // Waits for the other members' calls of the same number.
  void Barrier();
  // Stops or restarts the streams of a fake GPU, without telling any peer.
  void SetDead(bool dead);
  std::map<int, int64_t> BytesSent() const;

  absl::Status Put(const std::string& key, const std::string& value) override;
  absl::StatusOr<std::string> Get(const std::string& key) override;

  static constexpr int kFirstRank = 10;
  const int self;
  const int size;
  std::shared_ptr<Device> device;
  std::unique_ptr<Buffer> arena;  // What is sent must lie in it.

 private:
  std::string PathOf(const std::string& key) const;

  const Platform& platform_;
  const std::string directory_;
  fake::World* const world_;
  fake::Process* process_ = nullptr;
  std::shared_ptr<NcclApi> nccl_;
  const Interrupt never_;
  int epoch_ = 0;  // Keeps the keys of different connections and barriers apart.
};

// Returns when all members have finished. Their failures become the test's.
void RunOn(const Platform& platform, int size, const std::function<void(Member&)>& work);

}  // namespace shardkeep
