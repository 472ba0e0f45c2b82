#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "common/base/clock.h"
#include "common/base/mailbox.h"
#include "common/status.h"
#include "server/job_table.h"

namespace shardkeep {

// Supplies the thread, the clock and the waiting that the jobs' pure JobStates lack. Thread-safe.
//
// One thread serves all calls. A call that must wait for other members is set aside and retried
// later. No call is answered before the state that it has seen is stored, and the calls that arrive
// during one database write share the next write.
class Coordinator {
 public:
  // A request, and the place for its response, must last until `finish` is called.
  struct Caller {
    Deadline deadline;  // Ends the wait for other members.
    std::function<bool()> has_gone;
    std::function<void(const absl::Status&)> finish;
  };

  static absl::StatusOr<std::unique_ptr<Coordinator>> Open(const std::string& state_path,
                                                           absl::Duration lease);
  Coordinator(JobStore store, std::vector<v1::Job> records, absl::Duration lease);
  ~Coordinator() { Stop(); }

  // Fails all calls, present and future.
  void Stop();

  // For any request that JobState takes.
  template <typename Request, typename Response>
  void Handle(const std::string& job, const Request& request, Response& response, Caller caller) {
    Submit({job, [&, this] { return Apply(job, request, response); }, std::move(caller)});
  }
  void Handle(const std::string& job, const v1::RegisterRequest& request,
              v1::RegisterResponse& response, Caller caller);
  void Handle(const std::string& job, const v1::JoinNodeRequest& request,
              v1::JoinNodeResponse& response, Caller caller);
  void Handle(const std::string& job, const v1::HeartbeatRequest& request,
              v1::HeartbeatResponse& response, Caller caller);
  void Handle(const std::string& job, const v1::PutRendezvousRequest& request,
              v1::PutRendezvousResponse& response, Caller caller);
  void Handle(const std::string& job, const v1::GetRendezvousRequest& request,
              v1::GetRendezvousResponse& response, Caller caller);
  void GetStatus(const v1::GetStatusRequest& request, const Scope& scope,
                 v1::GetStatusResponse& response, Caller caller);

 private:
  struct Call {
    std::string job;
    std::function<absl::Status()> attempt;  // Is retried while it returns DEADLINE_EXCEEDED.
    Caller caller;
    std::string key = {};  // The rendezvous key that it waits for, if any.
  };
  struct Answer {
    Call call;
    absl::Status status;
  };

  template <typename Request, typename Response>
  absl::Status Apply(const std::string& job, const Request& request, Response& response,
                     std::optional<int64_t> world_size = std::nullopt) {
    SK_ASSIGN_OR_RETURN(JobState* const state, jobs_.Find(job, world_size));
    SK_ASSIGN_OR_RETURN(response, state->Apply(request));
    return absl::OkStatus();
  }

  void Submit(Call call);
  void Serve();
  absl::Duration UntilFirstDeadline() const;
  void Attempt(Call call);
  // Stores the jobs and sends the answers. Then retries each waiting call whose job has changed,
  // whose key has been published, or whose deadline has passed.
  void AnswerAndRetry();

  const absl::Duration lease_;
  Mailbox<Call> arrivals_;
  // Only `thread_` uses these four.
  JobTable jobs_;
  std::multimap<int64_t, Call> waiting_;  // By deadline, as a value of NowNs().
  std::vector<Answer> unstored_;
  std::set<std::string> published_;  // The rendezvous keys that are new to waiting calls.
  std::thread thread_;
};

}  // namespace shardkeep
