#include "client/python/exit_guard.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "common/base/clock.h"
#include "common/base/signals.h"

namespace shardkeep {
namespace {

struct WatchedSignal {
  struct sigaction original {};
  std::atomic<int64_t> last_ns = 0;
  std::atomic<bool> last_was_typed = false;
};

// A signal handler can reach only what is global.
struct Guard {
  pid_t process = 0;
  std::array<WatchedSignal, NSIG> signals;
  std::atomic<int> handled = 0;  // The last signal that the script's own handler has had.
  std::atomic<int> fatal = 0;    // The first that has none.
  sem_t on_fatal{};
  std::atomic<bool> left_early = false;
  std::atomic<bool> python_has_ended = false;
} guard;

void DieOf(int signal) {
  std::signal(signal, SIG_DFL);
  kill(getpid(), signal);
}

// A signal to a whole job comes several times: directly, and forwarded by launchers and wrappers.
// Only the terminal's own repeats are meant as such.
bool IsEcho(WatchedSignal& watched, const siginfo_t& info) {
  const bool typed = info.si_code == SI_KERNEL;
  if (!typed && info.si_pid == getpid()) return false;  // A handler has raised it again.
  if (NowNs() - watched.last_ns < kEchoNs && !(typed && watched.last_was_typed)) return true;
  watched.last_ns = NowNs();
  watched.last_was_typed = typed;
  return false;
}

void OnSignal(int signal, siginfo_t* info, void* context) {
  WatchedSignal& watched = guard.signals[signal];
  const bool forked = getpid() != guard.process;
  if (!forked && IsEcho(watched, *info)) return;
  if (watched.original.sa_handler == SIG_DFL) {
    const bool insists = signal == SIGINT && (guard.fatal != 0 || guard.handled == SIGINT);
    if (forked || insists) return DieOf(signal);
    if (int none = 0; guard.fatal.compare_exchange_strong(none, signal)) sem_post(&guard.on_fatal);
    return;
  }
  guard.handled = signal;
  if ((watched.original.sa_flags & SA_SIGINFO) != 0) {
    watched.original.sa_sigaction(signal, info, context);
  } else {
    watched.original.sa_handler(signal);
  }
}

Ending EndingBy(int signal) {
  return MayConcernOneHost(signal) ? Ending::kCrashed : Ending::kFailed;
}

void AwaitFatalSignal(Session* session) {
  while (sem_wait(&guard.on_fatal) != 0) continue;
  const int signal = guard.fatal;
  if (!session->End(EndingBy(signal), "has got " + NameOfSignal(signal)).ok()) _exit(1);
  DieOf(signal);
}

void OnExit(int status, void* session) {
  if (getpid() != guard.process) return;
  const int signal = guard.handled;
  Ending ending = signal != 0 || guard.left_early ? Ending::kCutShort : Ending::kFinished;
  if (status != 0) {
    ending = signal != 0 && status == kSignalledBase + signal ? EndingBy(signal) : Ending::kFailed;
  }
  std::string reason = guard.left_early ? "has left its loop early" : "";
  if (status != 0) reason = absl::StrCat("has exited with code ", status);
  if (signal != 0) reason = "has ended after " + NameOfSignal(signal);
  if (static_cast<Session*>(session)->End(ending, reason).ok() || status != 0) return;
  std::fflush(nullptr);
  _exit(1);  // The state could not be saved.
}

}  // namespace

void GuardAgainstSignals(Session& session, bool handles_sigterm) {
  if (guard.process == 0) {
    guard.process = getpid();
    sem_init(&guard.on_fatal, 0, 0);
    if (session.embedded()) std::thread(AwaitFatalSignal, &session).detach();
  }
  if (getpid() != guard.process) return;
  for (const int signal : kStopSignals) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_sigaction == OnSignal) continue;
    const bool foreign = signal == SIGTERM && !handles_sigterm && action.sa_handler != SIG_IGN;
    if (foreign && session.embedded()) action = {};
    const bool harmless =
        action.sa_handler == SIG_IGN || (action.sa_handler == SIG_DFL && !session.embedded());
    if (harmless) continue;
    guard.signals[signal].original = action;
    action.sa_flags |= SA_SIGINFO | (action.sa_handler == SIG_DFL ? SA_RESTART : 0);
    action.sa_sigaction = OnSignal;
    sigaction(signal, &action, nullptr);
  }
}

void NoteLoopEnd(bool early) {
  guard.left_early = early;
  if (!early) guard.handled = 0;
}

bool IsDying() { return guard.fatal != 0; }

void EndAtExit(Session& session) {
  guard.python_has_ended = true;
  session.HoldModels();
  on_exit(OnExit, &session);
}

void FailAtExit() {
  const auto fail = [](int status, void*) {
    std::fflush(nullptr);
    if (status == 0) _exit(1);
  };
  on_exit(fail, nullptr);
}

bool PythonHasEnded() { return guard.python_has_ended; }

}  // namespace shardkeep
