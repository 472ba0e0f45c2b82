#include "worker/step/keep.h"

#include "common/base/limits.h"
#include "common/base/logging.h"
#include "common/device/cpu_device.h"
#include "common/sharding/wire.h"
#include "worker/state/claims.h"

namespace shardkeep {
namespace {

// With GPUs, twins are on by default, and they take the host's memory.
absl::Status CheckRoomForTwins(const v1::RecoveryPolicy& policy, const WorkerOptions& options,
                               const Telemetry& telemetry, const ModelSpec& spec,
                               DataPlane& plane) {
  const bool wanted = !policy.has_replicas() || policy.replicas() > 0;
  if (!plane.on_gpu() || !wanted || plane.shards().twin_shard) return absl::OkStatus();
  const int64_t own = FootprintOf(plane.plan(), {spec.moments, true, true}).host[kTwin];
  int64_t needed = own * plane.members().on_this_host();
  int64_t free = CpuDevice().FreeBytes();
  if (const int64_t limit = options.memory_limit; limit > 0 && needed <= free) {
    needed = own;
    free = limit - telemetry.memory_total();
  }
  if (needed <= free) return absl::OkStatus();
  return Exhausted(
      "rank ", options.rank, "'s host needs ", needed,
      " bytes of its own memory for the twins of the shards, and lacks ", needed - free,
      " of them. Give it more, or train without twins by --replicas 0, in which case a "
      "lost rank costs the steps since the last checkpoint.");
}

// Whether a loop reads weights after its step shows only when it does, which may be hours from now.
void WarnOfRoomForRestorePoint(const WorkerOptions& options, const Telemetry& telemetry,
                               const ModelSpec& spec, DataPlane& plane, bool twin) {
  const Plan& plan = plane.plan();
  const Footprint whole = FootprintOf(plan, {spec.moments, /*kept=*/true, twin});
  const int64_t on_host = plane.on_gpu() ? whole.host_total() : whole.device_total();
  const int64_t held = plane.on_gpu() ? telemetry.memory[kTwin].load() : telemetry.memory_total();
  const int64_t needed = RestorePointBytes(plan, spec.moments) * (twin ? 2 : 1);
  int64_t free = CpuDevice().FreeBytes() / plane.members().on_this_host() - (on_host - held);
  if (options.memory_limit > 0) {
    free = std::min(free, options.memory_limit - whole.device_total() - whole.host_total());
  }
  if (needed <= free) return;
  LogWarning("rank ", options.rank, " lacks ", needed - free,
             " bytes of the host's memory for a loop that reads weights after optimizer.step(), ",
             "which may then save and stop at the first such read. Read them at the start of the ",
             "next iteration, or use more members or more memory.");
}

v1::RecoveryPolicy PolicyOf(const v1::Keep& keep, const WorkerOptions& options, ModelId model) {
  v1::RecoveryPolicy policy;
  if (options.faults.replicas >= 0) policy.set_replicas(options.faults.replicas);
  if (keep.has_replicas()) policy.set_replicas(keep.replicas());
  policy.set_unsupervised(keep.unsupervised());
  policy.set_timeout_ms(absl::ToInt64Milliseconds(options.timeout));
  policy.set_min_members(options.faults.min_members);
  policy.set_max_restarts(options.faults.max_restarts);
  policy.set_elastic(keep.elastic());
  policy.set_joint(keep.joint());
  policy.set_embedded(options.backend.handoff != nullptr);
  policy.set_checkpoints(keep.checkpoints());
  policy.set_models(keep.models());
  policy.set_how_to_resume(keep.how_to_resume());
  policy.set_rescue_directory(keep.rescue_directory());
  // Without a launcher, all jobs have the same name by default.
  if (keep.unsupervised() && !keep.checkpoints() && !keep.rescue_directory().empty()) {
    absl::StrAppend(policy.mutable_rescue_directory(), "-", absl::Hex(ToWire(model)));
  }
  return policy;
}

// Trainers go on unprotected after a refusal that says the call does not fit. They must not go on
// with a directory that they cannot save into, so this refusal has another code.
void RefuseDirectory(const v1::Error& cause, const TrainerEndpoint& trainer) {
  v1::WorkerMessage message;
  *message.mutable_kept()->mutable_refusal() = ToProto(Unavailable(cause.message()));
  trainer.Send(std::move(message));
}

}  // namespace

absl::StatusOr<std::optional<PlannedEnd>> AnswerKeep(const v1::Keep& keep,
                                                     const WorkerOptions& options,
                                                     const Telemetry& telemetry, ModelState& model,
                                                     DataPlane& plane,
                                                     const TrainerEndpoint& trainer) {
  SK_ASSIGN_OR_RETURN(
      const v1::Decision probe,
      model.saver.Probe(keep.checkpoints() ? keep.rescue_directory() : "", model.spec,
                        plane.members(), std::bind_front(&DataPlane::VoteAmongAll, &plane)));
  if (probe.has_refusal()) {
    RefuseDirectory(probe.refusal(), trainer);
    return std::nullopt;
  }
  const v1::RecoveryPolicy policy = PolicyOf(keep, options, plane.members().everyone().model);
  v1::Ballot ballot =
      Claiming("the number of replicas",
               policy.has_replicas() ? absl::StrCat(policy.replicas()) : "the default",
               "Give every rank the same.");
  const bool was_kept = model.kept;
  const bool was_private = plane.shard().has_private_weights();
  absl::Status objection = keep.obstacle().empty() ? CheckRange("replicas", policy.replicas(), 0, 1)
                                                   : Refused(keep.obstacle());
  if (objection.ok()) objection = CheckRoomForTwins(policy, options, telemetry, model.spec, plane);
  if (objection.ok() && !was_kept) objection = plane.shard().UsePrivateWeights();
  if (!objection.ok()) {
    *ballot.mutable_objection() = ToProto(objection);
  } else if (!was_kept) {
    SK_RETURN_IF_ERROR(plane.gatherer().Drain());
    plane.shard().TakeArenaWeights();
    model.kept = true;  // Another member may end the generation before this one has the decision.
  }
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, plane.VoteAmongAll(std::move(ballot)));
  v1::WorkerMessage message;
  v1::Kept& kept = *message.mutable_kept();
  if (decision.has_refusal()) {
    *kept.mutable_refusal() = decision.refusal();
    model.kept = was_kept;
    if (!was_private) plane.shard().UseArenaWeights();
  }
  trainer.Send(std::move(message));
  if (decision.has_refusal()) return std::nullopt;
  if (!was_kept) {
    const bool by_default = plane.on_gpu() || policy.embedded() ||
                            plane.members().on_this_host() < plane.members().division().size();
    const bool twin = policy.has_replicas() ? policy.replicas() > 0 : by_default;
    WarnOfRoomForRestorePoint(options, telemetry, model.spec, plane,
                              twin && plane.plan().members() > 1);
  }
  PlannedEnd end = EndFor("the model is kept from now on.");
  *end.mutable_policy() = policy;
  end.set_steps(plane.store().progress().steps);
  return end;
}

}  // namespace shardkeep
