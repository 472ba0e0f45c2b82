#pragma once

#include <map>
#include <memory>

#include "worker/collector.h"
#include "worker/model_table.h"
#include "worker/surroundings.h"

namespace shardkeep {

// The members' ranks in the job, in the order of their trainers' ranks. A worker that is not yet
// among them counts as the last.
std::vector<int> RosterFor(const Surroundings& surroundings);

v1::DescribeResponse DescribeToTrainer(const Surroundings& surroundings);

// One attached trainer, as its worker sees it. Routes its messages. Not thread-safe.
class TrainerSession {
 public:
  // `send` may be called from any thread, also after the session has ended.
  TrainerSession(const Surroundings& surroundings, ModelTable& table, Reply send);
  // Leaves the trainer's models, and tells the coordinator how the trainer ended.
  ~TrainerSession();

  // A failure is a breach of the protocol, and ends the session.
  absl::Status Receive(v1::TrainerMessage message);
  bool said_goodbye() const { return said_goodbye_; }
  // Where the messages to a model wait for its thread, or null.
  std::shared_ptr<const Term::Requests> RequestsOf(uint64_t handle) const;

 private:
  absl::Status Greet(const v1::Hello& hello);
  absl::Status Record(const v1::Record& record) const;
  void SendStats() const;
  absl::Status Open(uint64_t handle, v1::Open open);
  std::string Describe(absl::string_view fate) const;

  const Surroundings surroundings_;
  ModelTable& table_;
  const Reply send_;
  const std::shared_ptr<Mailbox<v1::Done>> releases_;  // The answers to ReleaseMemory.
  std::optional<int> pid_;
  bool said_goodbye_ = false;
  bool failed_ = false;
  bool has_opened_ = false;
  Collector collector_;
  std::map<uint64_t, std::shared_ptr<HostedModel>> models_;  // By handle.
};

}  // namespace shardkeep
