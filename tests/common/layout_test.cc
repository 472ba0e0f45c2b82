#include "common/sharding/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "tests/support/draw.h"

namespace shardkeep {
namespace {

TEST(Layout, EveryMemberHasOneTwinInAnotherDomainIfThatCanBe) {
  for (int seed = 0; seed < 500; ++seed) {
    Draw draw(seed);
    std::vector<std::string> domains(draw.Between(2, 20));
    const int hosts = draw.Between(1, 5);
    for (std::string& domain : domains) domain = absl::StrCat(draw.Between(1, hosts));
    int64_t largest = 0;
    for (const std::string& domain : domains)
      largest = std::max(largest, std::ranges::count(domains, domain));

    const std::vector<int> wards = ChooseTwins(domains);
    EXPECT_EQ(std::set(wards.begin(), wards.end()).size(), domains.size());
    int64_t together = 0;
    for (int place = 0; place < std::ssize(wards); ++place) {
      EXPECT_NE(wards[place], place);
      together += domains[wards[place]] == domains[place] ? 1 : 0;
    }
    EXPECT_EQ(together, std::max<int64_t>(2 * largest - std::ssize(domains), 0)) << seed;
  }
}

}  // namespace
}  // namespace shardkeep
