// How a launcher has its workers make their state safe, and tells the user the outcome.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "client/cli/local_member.h"

namespace shardkeep {

// What the workers of one node say.
struct WorkerAnswers {
  bool ended = true;                       // All that are alive are done with the job.
  std::optional<v1::StopOutcome> outcome;  // Set if the whole job has stopped.
  std::string owed_save;                   // Why a save has yet to be made or finished, if so.
};

// Waits until no worker of these members holds state that is not safe elsewhere, or until the user
// insists on stopping.
WorkerAnswers StopWorkers(const Launching& launching, const std::deque<LocalMember>& members,
                          v1::StopRequest::Target target, const std::string& reason);
// Asks them without stopping anything.
WorkerAnswers AskWorkers(const std::deque<LocalMember>& members);

// Returns whether the state is saved.
bool SayOutcome(const v1::StopOutcome& outcome);

// Says what has become of the job after StopWorkers. Returns false unless its state is safe.
bool SayWhatIsLeft(const v1::Job& job, v1::StopRequest::Target target, WorkerAnswers answers);

}  // namespace shardkeep
