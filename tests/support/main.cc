// The C++ tests. Run them through ctest, or from tests/, where they find their fixtures.
#include <gtest/gtest.h>

#include <csignal>

#include "common/logging.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  std::signal(SIGPIPE, SIG_IGN);  // As in the daemons.
  shardkeep::InitLogging("test", shardkeep::Severity::kWarning);
  return RUN_ALL_TESTS();
}
