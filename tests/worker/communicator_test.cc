// The contract of Communicator, on every implementation.
#include <cmath>

#include "tests/support/draw.h"
#include "tests/support/platform.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

constexpr int kMembers = 3;

// A member with one communicator, and a stream for it.
struct Party {
  explicit Party(Member& own, absl::Duration timeout = absl::Seconds(60))
      : member(own), self(own.self), communicator(std::move(own.Connect(1, timeout)[0])) {}
  // Closing a communicator can break what a slower peer has not finished.
  ~Party() {
    bench.stream().Drain();
    Catching([&] { member.Barrier(); });
  }

  template <typename T>
  std::span<T> Put(const std::vector<T>& values) {
    return bench.Write(values, member.arena->bytes().data());
  }
  std::span<double> BeginAllReduce(double value) {
    const std::span<double> values = Put(std::vector{value});
    communicator->AllReduce(values, bench.stream());
    return values;
  }
  absl::Status Finish() const {
    bench.stream().Drain();
    return communicator->Poll();
  }

  Member& member;
  const int self;
  std::unique_ptr<Communicator> communicator;
  Workbench bench{*member.device};
};

class CommunicatorTest : public testing::TestWithParam<Platform> {
 protected:
  static void Run(const std::function<void(Party&)>& work,
                  absl::Duration timeout = absl::Seconds(60)) {
    RunOn(GetParam(), kMembers, [&](Member& member) {
      Party party(member, timeout);
      work(party);
    });
  }
};

TEST_P(CommunicatorTest, ReduceScatterGivesEachTheSumOfItsSlice) {
  Run([](Party& party) {
    for (const int count : {1, 33, 300'000}) {
      std::vector<std::vector<float>> sent;
      std::vector<float> expected(count);
      for (int member = 0; member < kMembers; ++member) {
        sent.push_back(Draw(member).Wholes(int64_t{count} * kMembers));
        for (int i = 0; i < count; ++i) expected[i] += sent[member][party.self * count + i];
      }
      const std::span<float> sums = party.bench.Upload(std::vector<float>(count));
      party.communicator->ReduceScatter(party.Put(sent[party.self]), sums.data(),
                                        party.bench.stream());
      EXPECT_TRUE(party.bench.Read(sums) == expected);
    }
    EXPECT_OK(party.Finish());
  });
}

TEST_P(CommunicatorTest, CollectivesInARowSeeEachOthersResults) {
  Run([](Party& party) {
    const std::span<double> values = party.BeginAllReduce(party.self + 1);
    for (int i = 0; i < 19; ++i) party.communicator->AllReduce(values, party.bench.stream());
    EXPECT_EQ(party.bench.Read(values)[0], 6 * std::pow(3, 19));
    EXPECT_OK(party.Finish());
  });
}

TEST_P(CommunicatorTest, AllGatherFillsEverySliceOnSeveralCommunicatorsAtOnce) {
  RunOn(GetParam(), kMembers, [](Member& member) {
    const auto communicators = member.Connect(2);
    std::array<Workbench, 2> lanes{Workbench(*member.device), Workbench(*member.device)};
    std::array<std::span<int>, 2> slices;
    for (int lane = 0; lane < 2; ++lane) {
      slices[lane] = lanes[lane].Write(std::vector<int>(kMembers, 10 * lane + member.self),
                                       member.arena->as<int>() + ptrdiff_t{64} * lane);
      communicators[lane]->AllGather(std::as_writable_bytes(slices[lane]), lanes[lane].stream());
    }
    EXPECT_EQ(lanes[1].Read(slices[1]), std::vector({10, 11, 12}));
    EXPECT_EQ(lanes[0].Read(slices[0]), std::vector({0, 1, 2}));
    member.Barrier();
  });
}

TEST_P(CommunicatorTest, ExchangeGoesBothWaysAndNeedsOnlyTheMembersNamed) {
  Run([](Party& party) {
    if (party.self == 1) return;
    const std::span<int> pair = party.Put(std::vector{party.self, -1});
    party.communicator->Exchange(
        {{2 - party.self, std::as_bytes(pair.first(1)), std::as_writable_bytes(pair.last(1))}},
        party.bench.stream());
    EXPECT_EQ(party.bench.Read(pair), std::vector({party.self, 2 - party.self}));
    EXPECT_OK(party.Finish());
  });
}

TEST_P(CommunicatorTest, AnAbortedCollectiveEndsButIsNotToBeTrustedAndAFreshGroupWorks) {
  RunOn(GetParam(), kMembers, [](Member& member) {
    if (Party first(member); member.self == 0) {
      first.BeginAllReduce(1);
      first.communicator->Abort();
      first.BeginAllReduce(1);
      EXPECT_TRUE(absl::IsCancelled(first.Finish()));
    }
    Party second(member);
    EXPECT_EQ(second.bench.Read(second.BeginAllReduce(1))[0], kMembers);
    EXPECT_OK(second.Finish());
  });
}

TEST_P(CommunicatorTest, APeerThatNeverComesFailsTheCollectiveAtTheDeadline) {
  const auto work = [](Party& party) {
    if (party.self != 0) return;
    party.BeginAllReduce(1);
    EXPECT_ERROR(party.Finish(), "rank 10 gave up waiting for");
  };
  Run(work, absl::Milliseconds(300));
}

INSTANTIATE_TEST_SUITE_P(Contract, CommunicatorTest, testing::ValuesIn(AllPlatforms()),
                         testing::PrintToStringParamName());

// What the host's collectives promise beyond the contract.
class HostCommunicatorTest : public CommunicatorTest {};

TEST_P(HostCommunicatorTest, SumsAreTakenInTheMembersOrder) {
  Run([](Party& party) {
    const std::array values = {1e8F, -1e8F, 1.0F};
    float sum = 0;
    party.communicator->ReduceScatter(party.Put(std::vector(kMembers, values[party.self])), &sum,
                                      party.bench.stream());
    EXPECT_OK(party.Finish());
    EXPECT_EQ(sum, 1);
  });
}

TEST_P(HostCommunicatorTest, ADeadPeerIsNamed) {
  Run([](Party& party) {
    if (party.self == 1) party.communicator = nullptr;
    if (party.self != 0) return;
    party.BeginAllReduce(1);
    EXPECT_ERROR(party.Finish(), "rank 11's worker is gone");
  });
}

TEST_P(HostCommunicatorTest, MembersThatAreOutOfStepFindOut) {
  Run([](Party& party) {
    if (party.self == 2) {
      party.communicator->AllGather(party.member.arena->bytes().first(kMembers * sizeof(double)),
                                    party.bench.stream());
    } else {
      party.BeginAllReduce(1);
    }
    EXPECT_ERROR(party.Finish(), "different collectives");
  });
}

INSTANTIATE_TEST_SUITE_P(Cpu, HostCommunicatorTest, testing::ValuesIn(CpuPlatforms()),
                         testing::PrintToStringParamName());

class NcclCommunicatorTest : public CommunicatorTest {};

TEST_P(NcclCommunicatorTest, APeerThatDiesSilentlyAfterIssuingFailsTheCollectiveAtTheDeadline) {
  const auto work = [](Party& party) {
    if (party.self == 1) party.member.SetDead(true);
    if (party.self != 2) {
      party.communicator->AllReduce({party.member.arena->as<double>(), 1}, party.bench.stream());
    }
    if (party.self == 0) {
      EXPECT_ERROR(party.Finish(), "gave up waiting");
    }
    party.member.Barrier();
    party.member.SetDead(false);
  };
  Run(work, absl::Milliseconds(300));
}

INSTANTIATE_TEST_SUITE_P(Fake, NcclCommunicatorTest, testing::ValuesIn(FakeGpuPlatforms()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shardkeep
