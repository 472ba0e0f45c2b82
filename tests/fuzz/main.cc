// libFuzzer's entry points. $FUZZ_TARGET chooses among those of targets.h.
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <map>

#include "common/base/logging.h"
#include "tests/fuzz/targets.h"

namespace {

using Target = bool (*)(std::span<const uint8_t>);

Target Chosen() {
  const char* name = std::getenv("FUZZ_TARGET");
  return std::map<std::string, Target>{{"checkpoint", shardkeep::FuzzCheckpoint},
                                       {"coordinator", shardkeep::FuzzCoordinator},
                                       {"worker", shardkeep::FuzzWorker}}
      .at(name == nullptr ? "" : name);
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  std::signal(SIGPIPE, SIG_IGN);
  shardkeep::InitLogging("fuzz", shardkeep::Severity::kError);
  // Where to put a first input for the corpus.
  if (const char* seed = std::getenv("FUZZ_SEED"))
    std::ofstream(seed) << shardkeep::ValidCheckpoint();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Target kTarget = Chosen();
  kTarget({data, size});
  return 0;
}
