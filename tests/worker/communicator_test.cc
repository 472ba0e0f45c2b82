// The contract of Communicator, on every transport.
#include <cstring>
#include <map>

#include "absl/synchronization/mutex.h"
#include "tests/support/draw.h"
#include "tests/support/expect.h"
#include "tests/support/threads.h"
#include "worker/collectives/topology.h"
#include "worker/device/cpu_device.h"

namespace shardkeep {
namespace {

constexpr int kMembers = 3;
constexpr int kFirstRank = 10;
constexpr absl::Duration kLong = absl::Seconds(60);

class LocalRendezvous final : public Rendezvous {
 public:
  absl::Status Put(const std::string& key, const std::string& value) override {
    const absl::MutexLock lock(&mutex_);
    values_[key] = value;
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    const auto present = [&] { return values_.contains(key); };
    const absl::MutexLock lock(&mutex_);
    if (!mutex_.AwaitWithTimeout(absl::Condition(&present), kLong)) return TimedOut(key);
    return values_[key];
  }

 private:
  absl::Mutex mutex_;
  std::map<std::string, std::string> values_;
};

struct Member {
  template <typename T>
  std::span<T> Fill(const std::vector<T>& values) const {
    std::copy(values.begin(), values.end(), arena->as<T>());
    return {arena->as<T>(), values.size()};
  }
  absl::Status Finish() const {
    stream->Drain();
    return communicator->Poll();
  }

  std::unique_ptr<Buffer> arena;
  std::unique_ptr<Communicator> communicator;
  std::unique_ptr<Stream> stream;
};

// The parameter has a letter for each member. Members with the same letter share memory.
class CommunicatorTest : public testing::TestWithParam<std::string> {
 protected:
  std::vector<Member> Connect(absl::Duration timeout = kLong) {
    const std::string& hosts = GetParam();
    std::vector<Member> members(kMembers);
    LocalRendezvous rendezvous;
    const Interrupt never;
    OnEach(kMembers, [&](int self) {
      Member& member = members[self];
      member.arena = Must(device_.AllocateShared(16 << 20));
      member.stream = device_.NewStream();
      Topology topology{{},      self,    hosts != "aaa", "127.0.0.1", kLong,
                        timeout, device_, *member.arena,  rendezvous,  never};
      for (int peer = 0; peer < kMembers; ++peer) {
        topology.members.push_back({kFirstRank + peer, hosts[peer] == hosts[self]});
      }
      member.communicator = std::move(Must(shardkeep::Connect(topology, 1))[0]);
    });
    return members;
  }

  static void BeginAllReduce(const Member& member, size_t count = 1) {
    member.communicator->AllReduce({member.arena->as<double>(), count}, *member.stream);
  }

 private:
  CpuDevice device_;
};

TEST_P(CommunicatorTest, ReduceScatterSumsInTheMembersOrder) {
  const std::vector<Member> members = Connect();
  for (const int count : {1, 33, 300'000}) {
    std::vector<std::vector<float>> sent;
    std::vector<std::vector<float>> sums(kMembers, std::vector<float>(count));
    for (int m = 0; m < kMembers; ++m) {
      sent.push_back(Draw(m).Normals(int64_t{count} * kMembers));
      members[m].communicator->ReduceScatter(members[m].Fill(sent[m]), sums[m].data(),
                                             *members[m].stream);
    }
    for (const Member& member : members) ASSERT_OK(member.Finish());
    for (int i = 0; i < count * kMembers; ++i) {
      ASSERT_EQ(sums[i / count][i % count], sent[0][i] + sent[1][i] + sent[2][i]);
    }
  }
}

TEST_P(CommunicatorTest, AllGatherFillsEverySlice) {
  const std::vector<Member> members = Connect();
  for (int m = 0; m < kMembers; ++m) {
    const std::span<int> slices = members[m].Fill(std::vector<int>(kMembers, m + 1));
    members[m].communicator->AllGather(std::as_writable_bytes(slices), *members[m].stream);
  }
  for (const Member& member : members) {
    ASSERT_OK(member.Finish());
    EXPECT_EQ(std::vector(member.arena->as<int>(), member.arena->as<int>() + kMembers),
              std::vector({1, 2, 3}));
  }
}

TEST_P(CommunicatorTest, CollectivesInARowSeeEachOthersResults) {
  const std::vector<Member> members = Connect();
  for (int m = 0; m < kMembers; ++m) {
    members[m].Fill(std::vector<double>{m + 1.0});
    for (int round = 0; round < 20; ++round) BeginAllReduce(members[m]);
  }
  for (const Member& member : members) {
    ASSERT_OK(member.Finish());
    EXPECT_EQ(*member.arena->as<double>(), 6 * std::pow(3, 19));
  }
}

TEST_P(CommunicatorTest, ExchangeNeedsOnlyTheMembersNamed) {
  const std::vector<Member> members = Connect();
  const auto outgoing = std::as_bytes(members[0].Fill(std::vector<int>{42}));
  const auto incoming = std::as_writable_bytes(members[2].Fill(std::vector<int>{0}));
  members[0].communicator->Exchange({{2, outgoing, {}}}, *members[0].stream);
  members[2].communicator->Exchange({{0, {}, incoming}}, *members[2].stream);
  ASSERT_OK(members[0].Finish());
  ASSERT_OK(members[2].Finish());
  EXPECT_EQ(*members[2].arena->as<int>(), 42);
}

TEST_P(CommunicatorTest, AbortEndsAWaitAndFailsAllThatFollows) {
  const std::vector<Member> members = Connect();
  BeginAllReduce(members[0]);
  members[0].communicator->Abort();
  BeginAllReduce(members[0]);
  EXPECT_TRUE(absl::IsCancelled(members[0].Finish()));
}

TEST_P(CommunicatorTest, AFrozenPeerIsNamedAtTheDeadline) {
  const std::vector<Member> members = Connect(absl::Milliseconds(200));
  members[0].communicator->Exchange({{2, members[0].arena->bytes().first(8), {}}},
                                    *members[0].stream);
  EXPECT_ERROR(members[0].Finish(), "rank 10 gave up waiting for rank 12");
}

TEST_P(CommunicatorTest, ADeadPeerIsNamed) {
  std::vector<Member> members = Connect();
  members[1].communicator = nullptr;
  BeginAllReduce(members[0]);
  EXPECT_ERROR(members[0].Finish(), "rank 11's worker is gone");
}

TEST_P(CommunicatorTest, MembersThatAreOutOfStepFindOut) {
  const std::vector<Member> members = Connect();
  for (const int m : {0, 1}) BeginAllReduce(members[m]);
  members[2].communicator->AllGather(members[2].arena->bytes().first(kMembers * sizeof(double)),
                                     *members[2].stream);
  EXPECT_ERROR(members[0].Finish(), "different collectives");
}

INSTANTIATE_TEST_SUITE_P(Hosts, CommunicatorTest, testing::Values("aaa", "abc", "aab"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace shardkeep
