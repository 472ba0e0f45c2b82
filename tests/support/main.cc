// The C++ tests. Run them through ctest, or from tests/, where they find their fixtures.
#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

#include "common/base/logging.h"
#include "tests/support/fake_gpu/world.h"

namespace {

// A group that has gone wrong may take its whole timeout to wind down.
class ExitAtFirstFailure final : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) std::_Exit(1);
  }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (argc > 1 && std::string_view(argv[1]) == "--exit_at_first_failure") {
    testing::UnitTest::GetInstance()->listeners().Append(new ExitAtFirstFailure);
  }
  std::signal(SIGPIPE, SIG_IGN);  // As in the daemons.
  shardkeep::fake::OnBrokenRule([](const std::string& complaint) { ADD_FAILURE() << complaint; });
  shardkeep::InitLogging("test", shardkeep::Severity::kWarning);
  return RUN_ALL_TESTS();
}
