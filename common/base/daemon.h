#pragma once

#include <csignal>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "common/base/flags.h"
#include "common/base/logging.h"

namespace shardkeep {

// Lets the process open as many connections as the system allows, and makes its locks cheap.
void PrepareForManyCallers();

// Does what every daemon's `main` needs: it sets up logging and signals, and announces readiness.
class Daemon {
 public:
  // Adds --ready-fd and the log's flags. Must come before any thread starts, as it blocks signals.
  explicit Daemon(Flags& flags);

  void StartLogging(LogSource source) const;
  // Logs `status`, and returns the exit code for it.
  static int Fail(const absl::Status& status);
  // Returns a signal that asks the daemon to stop, if one has come since the last call.
  std::optional<int> TakeSignal() const;
  // Announces `address`, waits for such a signal, and returns it.
  int Serve(const std::string& address) const;

 private:
  std::string log_level_ = "info";
  std::string log_format_ = "text";
  int ready_fd_ = -1;
  sigset_t stop_signals_{};
};

}  // namespace shardkeep
