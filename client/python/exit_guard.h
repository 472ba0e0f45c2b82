// Tells the worker how a Python process ends, in the cases that Python code cannot see: a signal
// without a handler, and the status given to sys.exit(). There is one guard in a process.
#pragma once

#include "client/session.h"

namespace shardkeep {

// Starts to watch for the signals that stop a job. One that has a handler still gets to it. One
// that would kill an embedded worker does so only once that worker's shards are safe. Call it again
// to cover handlers that have been installed since. Unless the script `handles_sigterm`, any
// handler of that signal counts as fatal.
void GuardAgainstSignals(Session& session, bool handles_sigterm);
// Says how a loop has ended. If the last one has ended `early`, the job saves even after an exit
// with 0. A loop that has reached its total makes earlier signals irrelevant.
void NoteLoopEnd(bool early);
// Whether a signal is ending the process. Other threads should then wait for that end.
bool IsDying();

// Ends the session when the process exits, by its exit status. Python must be about to finalize.
void EndAtExit(Session& session);
// Whether EndAtExit has been called, so that nothing may call into Python any more.
bool PythonHasEnded();

// Turns an exit code of 0 into 1. Call it before EndAtExit, which then takes effect first.
void FailAtExit();

}  // namespace shardkeep
