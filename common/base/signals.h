// The signals that stop a job. docs/faults.md says what each does.
#pragma once

#include <array>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <string>

#include "absl/strings/str_cat.h"

namespace shardkeep {

// Each of these ends a process that has no handler for it, and so must first save the job.
inline constexpr std::array kStopSignals = {SIGTERM, SIGHUP, SIGINT, SIGUSR1, SIGUSR2};

// Within this time, a repeat of a signal is taken for a copy that a wrapper has forwarded.
inline constexpr int64_t kEchoNs = 1'000'000'000;

// A shell reports a process that a signal has killed with this exit code plus the signal's number.
inline constexpr int kSignalledBase = 128;

// Whether the signal may mean only that this host goes away, while the rest of the job goes on.
inline bool MayConcernOneHost(int signal) { return signal == SIGTERM || signal == SIGHUP; }

// A trainer writes the stacks of its threads to its log when it gets this signal.
inline int DumpStacksSignal() { return SIGRTMIN + 1; }

// Returns a name such as "SIGTERM".
inline std::string NameOfSignal(int signal) {
  const char* const name = sigabbrev_np(signal);
  return name == nullptr ? absl::StrCat("signal ", signal) : absl::StrCat("SIG", name);
}

}  // namespace shardkeep
