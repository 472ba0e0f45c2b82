#pragma once

#include <map>
#include <memory>

#include "worker/base/reply.h"
#include "worker/peers/small_collective_client.h"
#include "worker/service/model_table.h"

namespace shardkeep {

v1::DescribeResponse DescribeToTrainer(const WorkerOptions& options, const Membership& membership);

// Routes the messages of one attached trainer to its models. Not thread-safe.
class TrainerSession {
 public:
  // Makes the session of a trainer that has just attached.
  using Factory = std::function<std::unique_ptr<TrainerSession>(Reply send)>;

  // `send` may be called from any thread, also after the session has ended.
  TrainerSession(const WorkerOptions& options, Membership& membership, Telemetry& telemetry,
                 SmallCollectiveServer& collective_server, ModelTable& table, Reply send);
  // Leaves the trainer's models, and tells the coordinator how the trainer ended.
  ~TrainerSession();

  // A failure is a breach of the protocol, and ends the session.
  absl::Status Receive(v1::TrainerMessage message);
  bool said_goodbye() const { return goodbye_.has_value(); }
  // Returns the mailbox in which a model's requests wait for its thread, or null.
  std::shared_ptr<const GenerationScope::Requests> RequestsOf(uint64_t handle) const;

 private:
  absl::Status Greet(const v1::Hello& hello);
  absl::Status Record(const v1::Record& record) const;
  absl::Status Open(uint64_t handle, v1::Open open);
  std::string Describe(absl::string_view outcome) const;

  const WorkerOptions& options_;
  Membership& membership_;
  Telemetry& telemetry_;
  SmallCollectiveServer& collective_server_;
  ModelTable& table_;
  const Reply send_;
  const std::shared_ptr<Mailbox<v1::Done>> releases_;  // The answers to ReleaseMemory.
  std::optional<int> pid_;
  std::optional<v1::Goodbye> goodbye_;
  bool has_opened_ = false;
  SmallCollectiveClient collectives_;
  std::map<uint64_t, std::shared_ptr<ModelRuntime>> models_;  // By handle.
};

}  // namespace shardkeep
