// Parses command lines. It hides CLI11, whose header is slow to compile.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace shardkeep {

// The flags of a program or of one of its subcommands. The variables must outlive Parse, and
// their initial values are the defaults.
class Flags {
 public:
  struct Flag {
    std::string names;  // Such as "-n,--nproc".
    std::string help;
    // The environment variable that is read when the flag is absent. By default it is derived from
    // the names: `run --node-rank` has SHARDKEEP_RUN_NODE_RANK.
    std::string env = {};
    bool required = false;
  };

  Flags(const std::string& program, const std::string& description);

  // Exactly one subcommand must be chosen.
  Flags AddSubcommand(const std::string& name, const std::string& description);

  void Add(const Flag& flag, std::string& value, const std::vector<std::string>& choices = {});
  template <typename Number>  // int, int64_t or double.
  void Add(const Flag& flag, Number& value, Number low, Number high);
  void AddSwitch(const Flag& flag, bool& value);
  // Takes the first positional argument and all after it, flags included.
  void AddCommand(const Flag& flag, std::vector<std::string>& words);

  // Returns the exit code if the program should end now, after help or an error.
  std::optional<int> Parse(int argc, char** argv);
  // Parses these words and the environment, for a library that must not print or exit.
  absl::Status Parse(std::vector<std::string> words);
  bool chosen() const;

 private:
  explicit Flags(std::shared_ptr<CLI::App> app) : app_(std::move(app)) {}

  std::shared_ptr<CLI::App> app_;
};

}  // namespace shardkeep
