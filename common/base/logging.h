// Writes log lines to standard error. It hides spdlog, whose headers are slow to compile.
#pragma once

#include <optional>
#include <string>

#include "absl/strings/str_cat.h"

namespace shardkeep {

enum class Severity { kInfo, kWarning, kError };

// Takes "info", "warning" or "error".
inline Severity SeverityNamed(absl::string_view name) {
  if (name == "info") return Severity::kInfo;
  return name == "warning" ? Severity::kWarning : Severity::kError;
}

// Whose lines these are, and how they are written.
struct LogSource {
  std::string name;
  bool json = false;  // An object on each line, in place of text.
  std::string job = {};
  std::optional<int> rank = std::nullopt;
};

// Hides lines below `least`.
void InitLogging(const LogSource& source, Severity least);
inline void InitLogging(const std::string& name, Severity least) {
  InitLogging(LogSource{name}, least);
}

// Escapes control characters, so that no name can forge a line or steer a terminal.
std::string Printable(absl::string_view text);

// A process that serves several jobs passes the `job` that the line is about.
void LogLine(Severity severity, absl::string_view line, absl::string_view job = {});

template <typename... Parts>
void LogInfo(const Parts&... parts) {
  LogLine(Severity::kInfo, absl::StrCat(parts...));
}

template <typename... Parts>
void LogWarning(const Parts&... parts) {
  LogLine(Severity::kWarning, absl::StrCat(parts...));
}

template <typename... Parts>
void LogError(const Parts&... parts) {
  LogLine(Severity::kError, absl::StrCat(parts...));
}

}  // namespace shardkeep
