// Log lines on standard error. A seam in front of spdlog, whose headers are slow to compile.
#pragma once

#include <string>

#include "absl/strings/str_cat.h"

namespace shardkeep {

enum class Severity { kInfo, kWarning, kError };

// "info", "warning" or "error".
inline Severity SeverityNamed(absl::string_view name) {
  if (name == "info") return Severity::kInfo;
  return name == "warning" ? Severity::kWarning : Severity::kError;
}

// Names this process in its log lines, and hides those below `least`.
void InitLogging(const std::string& name, Severity least);

void LogLine(Severity severity, absl::string_view line);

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
