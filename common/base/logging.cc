#include "common/base/logging.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/time/time.h"

namespace shardkeep {
namespace {

spdlog::level::level_enum ToLevel(Severity severity) {
  if (severity == Severity::kInfo) return spdlog::level::info;
  return severity == Severity::kWarning ? spdlog::level::warn : spdlog::level::err;
}

class Formatter final : public spdlog::formatter {
 public:
  explicit Formatter(LogSource source) : source_(std::move(source)) {}

  void format(const spdlog::details::log_msg& message, spdlog::memory_buf_t& out) override {
    const absl::Time time = absl::FromChrono(message.time);
    const std::string level = spdlog::level::to_string_view(message.level).data();
    const std::string text(message.payload.data(), message.payload.size());
    const std::string job(message.logger_name.data(), message.logger_name.size());
    const std::string line =
        source_.json ? AsJson(time, level, job.empty() ? source_.job : job, text)
                     : AsText(time, level, job.empty() ? text : "job \"" + job + "\": " + text);
    out.append(line.data(), line.data() + line.size());
    out.push_back('\n');
  }
  std::unique_ptr<formatter> clone() const override { return std::make_unique<Formatter>(source_); }

 private:
  std::string AsText(absl::Time time, const std::string& level, const std::string& text) const {
    return absl::StrCat(
        absl::FormatTime("%Y-%m-%d %H:%M:%E3S", time, absl::LocalTimeZone()), " ", level, " ",
        source_.name, source_.rank ? absl::StrCat(" ", *source_.rank) : "", ": ", Printable(text));
  }

  std::string AsJson(absl::Time time, const std::string& level, const std::string& job,
                     const std::string& text) const {
    using Json = nlohmann::ordered_json;
    Json line = {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone())},
                 {"level", level},
                 {"process", source_.name}};
    if (!job.empty()) line["job"] = job;
    if (source_.rank) line["rank"] = *source_.rank;
    line["message"] = text;
    return line.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  const LogSource source_;
};

}  // namespace

void InitLogging(const LogSource& source, Severity least) {
  const auto logger =
      std::make_shared<spdlog::logger>("", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_formatter(std::make_unique<Formatter>(source));
  logger->set_level(ToLevel(least));
  spdlog::set_default_logger(logger);
}

std::string Printable(absl::string_view text) {
  std::string printable;
  for (const char& c : text) {
    printable += absl::ascii_iscntrl(c) ? absl::CHexEscape({&c, 1}) : std::string(1, c);
  }
  return printable;
}

void LogLine(Severity severity, absl::string_view line, absl::string_view job) {
  // A logger's name is all that reaches the formatter beside the line.
  const auto logger = spdlog::default_logger();
  (job.empty() ? logger : logger->clone(std::string(job)))
      ->log(ToLevel(severity), spdlog::string_view_t(line.data(), line.size()));
}

}  // namespace shardkeep
