#pragma once

#include <string>

#include "common/base/flags.h"

namespace shardkeep {

// `shardkeep checkpoint`, and its three subcommands.
class CheckpointCommand {
 public:
  // Must outlive the parsing of `flags`.
  explicit CheckpointCommand(Flags& flags);

  // Returns the exit code.
  int Run() const;

 private:
  Flags inspect_;
  Flags verify_;
  Flags export_;
  std::string directory_;
  std::string output_;
  bool json_ = false;
};

}  // namespace shardkeep
