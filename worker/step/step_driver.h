#pragma once

#include <vector>

#include "worker/checkpoint/loader.h"
#include "worker/step/cross_stage_sync.h"
#include "worker/step/handover.h"
#include "worker/step/router.h"
#include "worker/step/sequencer.h"
#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// Turns one trainer's requests into collectives that match those of its peers. It runs on one
// thread, the only one that issues any. docs/architecture.md describes the protocol.
class StepDriver {
 public:
  // `version` is the one that the shards have now.
  StepDriver(const WorkerOptions& options, const Membership& membership, Telemetry& telemetry,
             ModelState& model, GenerationScope& scope, const TrainerEndpoint& trainer,
             ShardVersion version);
  ~StepDriver() { model_.publisher.Abandon(); }

  // Serves requests until the members agree to end the generation, something fails, or the mailbox
  // is closed. Work may still be in flight.
  absl::StatusOr<PlannedEnd> Run();

 private:
  std::unique_ptr<Sequencer> NewSequencer() const;
  // Serves the requests that may come at any time, and returns the first of any other kind.
  absl::StatusOr<v1::TrainerMessage> NextRequest(absl::Duration timeout = absl::InfiniteDuration());
  absl::Status Serve(const v1::TrainerMessage& request);
  absl::StatusOr<v1::TrainerMessage> AwaitRequest(absl::Duration timeout);
  absl::Status Resume(const v1::Resume& resume);
  absl::Status Load(const v1::Load& load);
  absl::Status ShareBytes();
  absl::Status BeginRound(const v1::BeginRound& round);
  absl::Status Edit(const v1::Edit& edit);
  absl::Status Measure(const v1::Measure& measure);
  absl::Status Query(const v1::Query& query);
  absl::Status Retract();
  absl::Status Route(const v1::Route& route);
  absl::Status Step(const v1::Step& step);
  // Waits until all members have reached a Keep, a Save or a Load.
  absl::Status SyncOutsideStep();

  // Holds one sync round, and runs the reductions that any member has asked for. Unless it is
  // `blocking`, it may time out and return nothing.
  absl::StatusOr<std::optional<SyncHeader>> Sync(SyncHeader own, bool blocking = true);
  void AnswerRound(bool postponed) const;
  absl::StatusOr<v1::WorkerMessage> Ask(const v1::Query& query);
  // Joins the reductions of other members until none has gradients left, and answers the queries.
  absl::StatusOr<SyncHeader> SyncUntilQuiet(SyncHeader own, const v1::Query* query = nullptr);
  // Repeats that until no member has anything left to read before it rewrites, routes or steps.
  absl::StatusOr<SyncHeader> SyncUntilRead(const SyncHeader& own);
  // Does the same, and then syncs with the model's other parts. A member that is at the step, or
  // wants a joint norm, repeats this until all have caught up.
  absl::StatusOr<SyncHeader> SyncAllParts(SyncHeader own, std::span<const int> chosen = {});
  absl::Status AdoptBytes();
  absl::Status RunRound(SyncHeader& own, SyncHeader& totals);
  // Waits for the trainer's gradients for `bucket`, and returns where they are.
  absl::StatusOr<Reducer::Source> AwaitBucket(int bucket);

  // Holds sync rounds until all members are at the step, and their trainers let it go ahead.
  absl::StatusOr<SyncHeader> SyncForStep(const v1::Step& step);
  absl::Status AwaitConclusion(SyncHeader& own, absl::Duration timeout);
  absl::StatusOr<ShardStore::Progress> ProgressAfter(const v1::Step& step, SyncHeader& totals);
  // Ends all reads of the present version by checkpoints and subscribers.
  void BeforeShardChanges();
  // Lets subscribers read the present version, if it is the end of a step.
  void OfferWeights();
  void LearnOrder(SyncHeader& totals, v1::Stepped& stepped);

  const WorkerOptions& options_;
  const Membership& membership_;
  Telemetry& telemetry_;
  ModelState& model_;
  GenerationScope& scope_;
  DataPlane& plane_;
  const TrainerEndpoint& trainer_;
  const Plan& plan_;
  const int everyone_;  // How many members the model has.
  const bool has_parts_;
  const std::shared_ptr<const ModelMembers> members_;  // A copy that may outlive the generation.
  CrossStageSync cross_stage_sync_{model_.spec, plane_, scope_.exit_barrier, telemetry_.timeline};
  CrossStageSync::Findings findings_;  // From the last sync with the other parts.
  // The trainer's tracked state: as its chunks arrive, and as it was when last complete.
  TrackedState arriving_;
  TrackedState tracked_;
  std::optional<StagedLoad> load_;
  std::optional<PlannedEnd> end_;  // Set by the last request that this generation serves.
  Handover handover_{options_, membership_.lease(), model_, scope_, trainer_};
  Router router_{plane_, {telemetry_.timeline, options_.delays}};
  const std::unique_ptr<Sequencer> sequencer_ = NewSequencer();
  std::vector<int> order_;
  ShardVersion version_;  // See VersionedReader.
  // Why the trainer may be away for long, while other members need this one.
  enum class Absence { kNone, kUntilResume, kRoundPostponed } absence_;
  int64_t rounds_ = 0;
  // A step is expected to have as many rounds of reductions as the step before.
  int64_t rounds_before_step_ = 0;
  int64_t expected_last_round_ = 0;
  int64_t scalings_ = 0;      // See SyncHeader::scalings.
  v1::WorkerMessage answer_;  // To this member's latest query.
  bool clamped_ = false;      // Gradients have been clamped or written since the last update.
  bool scattered_in_place_ = false;  // Trainers' results have overwritten slices since then.
  bool mid_step_ = false;            // The last commit was Step.partial.
  uint64_t buckets_received_ = 0;
  bool quiet_ = true;        // Nothing was reduced since the last sync round without gradients.
  bool sum_in_use_ = false;  // The latest request measured, scaled or clamped the gradients.
  int64_t step_start_ns_ = NowNs();
};

}  // namespace shardkeep
