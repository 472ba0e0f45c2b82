#include "common/logging.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

namespace shardkeep {
namespace {

spdlog::level::level_enum ToLevel(Severity severity) {
  if (severity == Severity::kInfo) return spdlog::level::info;
  return severity == Severity::kWarning ? spdlog::level::warn : spdlog::level::err;
}

}  // namespace

void InitLogging(const std::string& name, Severity least) {
  spdlog::set_default_logger(std::make_shared<spdlog::logger>(
      name, std::make_shared<spdlog::sinks::stderr_color_sink_mt>()));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %n: %v");
  spdlog::set_level(ToLevel(least));
}

void LogLine(Severity severity, absl::string_view line) {
  spdlog::log(ToLevel(severity), spdlog::string_view_t(line.data(), line.size()));
}

}  // namespace shardkeep
