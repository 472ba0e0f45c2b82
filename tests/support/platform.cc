#include "tests/support/platform.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "absl/strings/str_replace.h"
#include "common/base/clock.h"
#include "common/base/temporary_directory.h"
#include "common/device/cuda/cuda_device.h"
#include "tests/support/expect.h"
#include "tests/support/threads.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kLong = absl::Seconds(60);

void InProcesses(int count, const std::function<void(int)>& work) {
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int index = 0; index < count; ++index) {
    if (children.emplace_back(fork()) != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    Catching([&] { work(index); });
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0) << "a member has failed";
  }
}

}  // namespace

std::vector<Platform> CpuPlatforms() {
  return {{.name = "shm"},
          {.name = "gloo", .hosts = "abc"},
          {.name = "mixed_in_processes", .hosts = "aab", .forks = true}};
}

std::vector<Platform> FakeGpuPlatforms() {
  return {{.name = "fake_random", .kind = Platform::Kind::kFakeGpu},
          {.name = "fake_late", .kind = Platform::Kind::kFakeGpu, .timing = fake::Timing::kLate}};
}

Platform RealGpuPlatform() {
  return {.name = "real_gpu", .kind = Platform::Kind::kRealGpu, .forks = true};
}

std::vector<Platform> AllPlatforms() {
  std::vector<Platform> all = CpuPlatforms();
  for (const Platform& platform : FakeGpuPlatforms()) all.push_back(platform);
  if (std::getenv("SHARDKEEP_TEST_GPU") != nullptr) all.push_back(RealGpuPlatform());
  return all;
}

Member::Member(const Platform& platform, int index, int count, std::string directory,
               fake::World* world)
    : self(index),
      size(count),
      platform_(platform),
      directory_(std::move(directory)),
      world_(world) {
  if (platform.kind == Platform::Kind::kFakeGpu) {
    process_ = &world->NewProcess();
    device = std::make_shared<CudaDevice>(world->Cuda(*process_, self));
    nccl_ = world->Nccl(*process_);
  } else if (platform.kind == Platform::Kind::kRealGpu) {
    PoseAsOwnHost(self);
    device = Must(OpenDevice("cuda", 0));
    nccl_ = Must(LoadNccl());
  } else {
    device = Must(OpenDevice("cpu", 0));
  }
  arena = Must(device->AllocateShared(4 << 20));
}

std::vector<std::unique_ptr<Communicator>> Member::Connect(int count, absl::Duration timeout) {
  ++epoch_;
  const std::string& hosts = platform_.hosts;
  Topology topology{.members = {},
                    .self = self,
                    .uses_gloo = hosts != "aaa",
                    .host = "127.0.0.1",
                    .connect_timeout = kLong,
                    .collective_timeout = timeout,
                    .device = *device,
                    .arena = arena.get(),
                    .rendezvous = *this,
                    .interrupt = never_,
                    .nccl = nccl_};
  for (int peer = 0; peer < size; ++peer) {
    topology.members.push_back({kFirstRank + peer, hosts[peer] == hosts[self]});
  }
  auto communicators = Must(shardkeep::Connect(topology, count));
  Barrier();
  return communicators;
}

void Member::Barrier() {
  ++epoch_;
  EXPECT_OK(Put(absl::StrCat("barrier/", self), ""));
  for (int peer = 0; peer < size; ++peer) Must(Get(absl::StrCat("barrier/", peer)));
}

void Member::SetDead(bool dead) {
  const std::lock_guard lock(world_->mutex);
  process_->dead = dead;
}

std::map<int, int64_t> Member::BytesSent() const {
  const std::lock_guard lock(world_->mutex);
  return process_->bytes_sent;
}

std::string Member::PathOf(const std::string& key) const {
  return absl::StrCat(directory_, "/", epoch_, absl::StrReplaceAll(key, {{"/", "-"}}));
}

absl::Status Member::Put(const std::string& key, const std::string& value) {
  const std::string path = PathOf(key);
  std::ofstream(path + ".part") << value;
  std::filesystem::rename(path + ".part", path);
  return absl::OkStatus();
}

absl::StatusOr<std::string> Member::Get(const std::string& key) {
  const std::string path = PathOf(key);
  const Deadline deadline(kLong);
  for (Backoff backoff; !std::filesystem::exists(path); backoff.Pause()) {
    if (deadline.passed()) return TimedOut("no member has put ", key);
  }
  std::stringstream value;
  value << std::ifstream(path).rdbuf();
  return value.str();
}

void RunOn(const Platform& platform, int size, const std::function<void(Member&)>& work) {
  const TemporaryDirectory directory = Must(TemporaryDirectory::Make());
  std::shared_ptr<fake::World> world;
  if (platform.kind == Platform::Kind::kFakeGpu) {
    world = std::make_shared<fake::World>(platform.timing, size);
  }
  (platform.forks ? InProcesses : OnEach)(size, [&](int self) {
    Member member(platform, self, size, directory.path(), world.get());
    work(member);
    EXPECT_OK(member.device->Poll());
  });
}

}  // namespace shardkeep
