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

    const std::vector<int> twin_of = ChooseTwins(domains);
    EXPECT_EQ(std::set(twin_of.begin(), twin_of.end()).size(), domains.size());
    int64_t together = 0;
    for (int place = 0; place < std::ssize(twin_of); ++place) {
      EXPECT_NE(twin_of[place], place);
      together += domains[twin_of[place]] == domains[place] ? 1 : 0;
    }
    EXPECT_EQ(together, std::max<int64_t>(2 * largest - std::ssize(domains), 0)) << seed;
  }
}

}  // namespace
}  // namespace shardkeep
