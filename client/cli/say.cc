#include "client/cli/say.h"

#include <iostream>

#include "common/base/logging.h"

namespace shardkeep {
namespace {

bool say_in_json = false;

}  // namespace

void Say(absl::string_view line) {
  if (say_in_json) return LogInfo(line);
  std::cerr << absl::StrCat("shardkeep: ", Printable(line), "\n");
}

void SayInJson(const std::string& job) {
  InitLogging({.name = "launcher", .json = true, .job = job}, Severity::kInfo);
  say_in_json = true;
}

int ReportOutcome(const absl::Status& status) {
  if (!status.ok()) Say(status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace shardkeep
