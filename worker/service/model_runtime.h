#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>

#include "worker/protocol/worker_machine.h"
#include "worker/service/rescue.h"
#include "worker/service/trainer_attachment.h"

namespace shardkeep {

// Runs one model on a worker, on a thread of its own: the negotiation, then one generation or, if
// the model is kept, as many as its WorkerMachine asks for. Thread-safe.
class ModelRuntime {
 public:
  ModelRuntime(const WorkerOptions& options, Membership& membership, Telemetry& telemetry,
               v1::Open open, Reply reply);
  // Joins a model that the job already keeps. It has no trainer until Adopt is called.
  ModelRuntime(const WorkerOptions& options, Membership& membership, Telemetry& telemetry,
               ModelId id);
  ~ModelRuntime();

  // Whether the model is kept, and waits for a trainer.
  bool orphaned() const;
  // Attaches a trainer to an orphaned model. Fails if the trainer has opened a different model.
  absl::Status Adopt(const v1::Open& open, Reply reply);
  void Deliver(v1::TrainerMessage request) { attachment_.Deliver(std::move(request)); }
  // The trainer is done with the model. Peers that still need it hear `reason`.
  void Leave(const std::string& reason, v1::Goodbye::Ending ending = v1::Goodbye::ENDING_FINISHED);
  // The trainer could not set the model up. Unless the model is kept, all members fail with
  // `cause`.
  void FailToStart(const absl::Status& cause);
  // Aborts all work for good, and tells the trainer. It saves nothing.
  void Fail(const absl::Status& status);
  // For a kept model: ends it here once its shards are safe, with their twins or in a checkpoint.
  void ExitWhenSafe(const std::string& reason);

  // Returns nothing until the coordinator has proposed a plan.
  std::optional<ModelId> id() const;
  void OnView(const v1::ModelView& view, const v1::JobView& job);
  // As in Membership::Observer. Returns whether the model can be dropped.
  bool OnDisowned(const absl::Status& reason);

  // These serve peers. The scope is null between generations, and has no data plane at first.
  std::shared_ptr<GenerationScope> scope() const;
  absl::StatusOr<std::string> ReadForPeer(const v1::ReadRequest& request) const;
  absl::StatusOr<v1::ReadMetadataResponse> ReadMetadataForPeer(
      const v1::ReadMetadataRequest& request) const;
  v1::StopResponse Stop(const v1::StopRequest& request);
  Rescue& rescue() { return rescue_; }
  Publisher& publisher() { return model_.publisher; }

  bool was_kept() const { return model_.kept; }
  bool kept() const { return model_.kept && phase_ != Phase::kDone; }
  bool holds_shards() const { return phase_ != Phase::kDone && !model_.lifecycle.Held().empty(); }
  bool has_trainer() const { return attachment_.attached(); }
  bool at_work() const { return phase_ == Phase::kAtWork; }
  // Whether neither the trainer nor any peer needs the model any more. Until then its connections
  // stay open, since closing one can discard what a slower peer has not read yet.
  bool disposable() const;

 private:
  using Event = WorkerMachine::Event;
  using Ending = absl::StatusOr<PlannedEnd>;  // Of a generation.

  enum class Phase {
    kAtWork,
    kLingering,  // Its trainer has finished, and it only serves its peers.
    kDone,
  };
  // What the coordinator has last said of this worker's part in the model.
  enum class Standing {
    kMember,
    kReleased,  // No peer needs this worker any more.
    kEvicted,   // It has lost its lease, and so has no departure to report.
  };

  // Fails once the model has.
  absl::Status Check() const;
  // Gives the machine an event. If it `halts`, the present generation ends with that status.
  void Post(Event event, const absl::Status& halts = absl::OkStatus());
  // After a refusal, reads the job's record. If this worker is no holder there, it tells the
  // machine that, and whether its shards are safe elsewhere.
  void Disown(const absl::Status& refusal);
  void ReportDeparture();
  absl::StatusOr<std::shared_ptr<Shard>> FindShare(const v1::Share& share) const;

  // The rest runs on the model's thread.
  void Run(const v1::Open& open, Reply reply);
  void Inherit();
  Ending RunFirstGeneration(const v1::Open& open, Reply reply);
  void SetSpec(ModelSpec spec);
  // NCCL does not say which peer has failed, so this waits a lease for the coordinator to say.
  void AwaitFailedPeer(const GenerationScope& scope) const;
  // For a model that is not kept: finds out why its generation has ended, and tells the trainer.
  void Diagnose(const absl::Status& ending);
  void Finish();

  // These are in model_keeping.cc. Keep drives the machine until the model ends.
  void Keep(std::optional<Event> first);
  void Carry(const WorkerMachine::Actions& actions, const WorkerMachine& machine);
  Event RunGeneration(const WorkerMachine& machine);
  Event EndGeneration(const Ending& ending);
  std::optional<Event> Ask(const WorkerMachine& machine);
  Event Fetch(const WorkerMachine& machine);
  Event SaveAndStop(const WorkerMachine& machine);
  // Destroys the last scope. Returns a new one, unless `generation` is zero.
  std::shared_ptr<GenerationScope> NextScope(uint64_t generation);

  const WorkerOptions& options_;
  Membership& membership_;
  Telemetry& telemetry_;
  Device& device_ = *options_.backend.device;
  const OfferId offer_id_{RandomId()};
  TrainerAttachment attachment_;
  ModelState model_{options_, telemetry_};
  Rescue rescue_{options_, model_};
  Mailbox<Event> events_;
  std::atomic<Phase> phase_ = Phase::kAtWork;
  std::atomic<Standing> standing_ = Standing::kMember;
  std::atomic_flag exit_wanted_;

  mutable absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool has_spec_ ABSL_GUARDED_BY(mutex_) = false;  // Once set, the spec never changes.
  std::optional<ModelId> id_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::ReportRequest::Leave> departure_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<GenerationScope> scope_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace shardkeep
