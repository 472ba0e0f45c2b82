#include "worker/collectives/half_reduction.h"

#include <numeric>

#include "tests/support/draw.h"
#include "tests/support/expect.h"
#include "tests/support/platform.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

constexpr int kSlice = 40;

// Returns, by member, the bytes that it has sent to other hosts.
std::vector<int64_t> ReduceOn(const std::vector<int>& hosts) {
  const auto members = static_cast<int>(hosts.size());
  std::vector<int64_t> crossing(members);
  const Platform platform{.kind = Platform::Kind::kFakeGpu, .hosts = std::string(members, 'a')};
  RunOn(platform, members, [&](Member& member) {
    // Sums of these are exact in float32, and not in bfloat16.
    std::vector<BFloat16> own;
    std::vector<float> expected(kSlice);
    for (int sender = 0; sender < members; ++sender) {
      const std::vector<float> values = Draw(sender).Wholes(int64_t{members} * kSlice);
      const float scale = sender % 2 == 0 ? 1024 : 1;
      for (int i = 0; i < kSlice; ++i) expected[i] += scale * values[member.self * kSlice + i];
      for (const float value : values) {
        if (sender == member.self) own.push_back(BFloat16::From(scale * value));
      }
    }
    const auto communicator = std::move(member.Connect()[0]);
    const auto reduction = Must(HalfReduction::Create(*member.device, hosts, member.self, kSlice));
    Workbench bench(*member.device);
    const std::span<float> sums = bench.Upload(std::vector<float>(kSlice));
    const std::map<int, int64_t> before = member.BytesSent();
    reduction->Run(std::as_bytes(bench.Upload(own)), DType::kBFloat16, sums.data(), *communicator,
                   bench.stream());
    EXPECT_EQ(bench.Read(sums), expected);
    for (const auto& [peer, bytes] : member.BytesSent()) {
      if (hosts[peer] != hosts[member.self]) crossing[member.self] += bytes - before.at(peer);
    }
    member.Barrier();
  });
  return crossing;
}

TEST(HalfReduction, SumsExactlyOnAnyHosts) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    Draw draw(seed);
    std::vector<int> hosts(draw.Between(1, 7));
    for (int& host : hosts) host = draw.Between(0, seed % 4);
    ReduceOn(hosts);
  }
}

TEST(HalfReduction, AHostSendsEachSliceOnce) {
  const std::vector<int64_t> crossing = ReduceOn({0, 0, 0, 0, 1, 1, 1, 1});
  EXPECT_EQ(std::accumulate(crossing.begin(), crossing.begin() + 4, int64_t{0}),
            sizeof(float) * 4 * kSlice);
}

}  // namespace
}  // namespace shardkeep
