#include "worker/attachment.h"

#include "common/limits.h"
#include "common/wire.h"
#include "worker/device/cpu_device.h"
#include "worker/layout_source.h"
#include "worker/state_runs.h"

namespace shardkeep {
namespace {

void Describe(const StepContext& context, uint64_t version, v1::Opened& opened) {
  opened.set_plan_digest(context.store.plan().digest());
  opened.set_members(context.store.plan().members());
  opened.set_member(context.store.member());
  opened.set_parts(context.generation.division().parts());
  opened.set_version(version);
  opened.set_steps(context.store.progress().steps);
}

// `opened` is a part of `message`.
absl::Status SendWithArena(const StepContext& context, v1::WorkerMessage& message,
                           v1::Opened& opened) {
  const WorkerOptions& options = context.surroundings.options;
  const SharedArena& shared = context.store.shared();
  opened.set_arena_bytes(std::ssize(shared.buffer->bytes()));
  context.estate.trainers_fences.insert(shared.fences);
  if (options.backend.handoff) {
    opened.set_handoff_key(options.backend.handoff->Put(shared));
    context.reply(message);
  } else {
    if (shared.fences) {
      SK_ASSIGN_OR_RETURN(*opened.mutable_fences(), shared.fences->Export());
    }
    SK_ASSIGN_OR_RETURN(const LocalListener listener, LocalListener::Create());
    opened.set_arena_socket(listener.name());
    context.reply(message);
    SK_ASSIGN_OR_RETURN(const LocalSocket socket,
                        listener.Accept(options.connect_timeout, context.term.interrupt));
    char carrier = 0;
    SK_RETURN_IF_ERROR(socket.Send(BytesOf(carrier), shared.buffer->Export()));
  }
  context.estate.trainers_arena = shared.buffer;
  context.estate.trainers_plan = context.store.plan().digest();
  return absl::OkStatus();
}

absl::Status HandOver(const StepContext& context, v1::WorkerMessage& message, v1::Opened& opened) {
  return WithContext("cannot hand the arena to the trainer",
                     SendWithArena(context, message, opened));
}

// Overwrites the arena's weights with the owners' private ones, without the other members' threads.
absl::Status RefreshAlone(const StepContext& context, uint64_t version) {
  const Plan& plan = context.store.plan();
  Device& device = context.surroundings.device;
  LayoutSource source(plan, context.generation.group(), version, &context.generation.holding(),
                      context.term.peers, context.surroundings.membership.lease());
  const std::unique_ptr<Stream> stream = device.NewStream();
  SK_ASSIGN_OR_RETURN(HostBridge bridge, HostBridge::Create(device, *stream));
  std::vector<std::byte> buffer(kMaxRangeElements * sizeof(float));
  for (int bucket = 0; bucket < plan.bucket_count(); ++bucket) {
    if (!context.store.IsExposed(bucket)) continue;
    const Bucket& layout = plan.buckets()[bucket];
    std::byte* target = context.store.BucketWeights(bucket).data();
    for (int member = 0; member < plan.members(); ++member) {
      for (const v1::Range& range :
           Cut(v1::Range::ARRAY_WEIGHTS, bucket, 0, layout.slice_elements)) {
        const auto values = std::span(buffer).first(range.count() * SizeOf(layout.dtype));
        SK_RETURN_IF_ERROR(source.ReadSlice(member, range, values));
        SK_RETURN_IF_ERROR(bridge.Upload(values, target));
        target += values.size();
      }
    }
  }
  return absl::OkStatus();
}

// Beside a GPU, twins are the default, and take the host's memory.
absl::Status CheckRoomForTwins(const StepContext& context, const v1::Terms& terms) {
  const bool wanted = !terms.has_replicas() || terms.replicas() > 0;
  if (!context.on_gpu() || !wanted || context.generation.holding().ward) return absl::OkStatus();
  const int64_t own =
      FootprintOf(context.store.plan(), {context.estate.spec.moments, true, true}).host[kTwin];
  int64_t needed = own * context.generation.members_on_host();
  int64_t free = CpuDevice().FreeBytes();
  if (const int64_t limit = context.surroundings.options.memory_limit;
      limit > 0 && needed <= free) {
    needed = own;
    free = limit - context.surroundings.telemetry.memory_total();
  }
  if (needed <= free) return absl::OkStatus();
  return Exhausted(
      "rank ", context.surroundings.options.rank, "'s host needs ", needed,
      " bytes of its own memory for the twins of the shards, and lacks ", needed - free,
      " of them. Give it more, or train without twins by --replicas 0, in which case a "
      "lost rank costs the steps since the last checkpoint.");
}

v1::Terms TermsOf(const v1::Keep& keep, const WorkerOptions& options) {
  v1::Terms terms;
  if (options.faults.replicas >= 0) terms.set_replicas(options.faults.replicas);
  if (keep.has_replicas()) terms.set_replicas(keep.replicas());
  terms.set_min_members(options.faults.min_members);
  terms.set_max_restarts(options.faults.max_restarts);
  terms.set_elastic(keep.elastic());
  terms.set_joint(keep.joint());
  terms.set_embedded(options.backend.handoff != nullptr);
  terms.set_checkpoints(keep.checkpoints());
  terms.set_rescue_directory(keep.rescue_directory());
  return terms;
}

}  // namespace

absl::Status AnswerOpen(const StepContext& context, bool inherited, uint64_t version) {
  v1::WorkerMessage message;
  Describe(context, version, *message.mutable_opened());
  message.mutable_opened()->set_inherited(inherited);
  return HandOver(context, message, *message.mutable_opened());
}

absl::Status AnswerResume(const StepContext& context, const v1::Resume& resume, uint64_t version,
                          Sequencer& sequencer) {
  const Plan& plan = context.store.plan();
  const bool same_memory = context.estate.trainers_arena.lock() == context.store.shared().buffer;
  const bool same_arena = same_memory && context.estate.trainers_plan == plan.digest();
  if (same_memory) SK_RETURN_IF_ERROR(context.AwaitTrainer(Plan::kStepFence));
  if (context.on_gpu()) {
    // The arena may have served a plan that had other things where this one has its zeros.
    const auto zeros =
        context.store.ArenaBytes(plan.zeros_offset(), plan.halves_offset() - plan.zeros_offset());
    context.generation.first_lane().stream->Accumulate(
        {{reinterpret_cast<float*>(zeros.data()), std::ssize(zeros) / int64_t{sizeof(float)}, 0}});
  }
  SK_RETURN_IF_ERROR(context.generation.gatherer().Drain());
  context.generation.fetcher().Pause();
  context.shard().edits().Clear();
  if (!resume.has_gradients()) context.store.ForgetGradients();
  if (!same_arena || !resume.has_weights()) {
    SK_ASSIGN_OR_RETURN(const bool refreshed, sequencer.RefreshWeights());
    if (!refreshed) SK_RETURN_IF_ERROR(RefreshAlone(context, version));
  }

  const ShardStore::Progress& progress = context.store.progress();
  context.ReplyTracked(progress.tracked);
  v1::WorkerMessage message;
  v1::Resumed& resumed = *message.mutable_resumed();
  Describe(context, version, *resumed.mutable_opened());
  resumed.set_generation(context.term.number);
  resumed.set_exact(progress.exact);
  resumed.set_borrowed(progress.borrowed);
  resumed.set_saved_steps(context.estate.saved_steps);
  if (!same_arena) return HandOver(context, message, *resumed.mutable_opened());
  context.reply(std::move(message));
  return absl::OkStatus();
}

absl::Status AnswerKeep(const StepContext& context, const v1::Keep& keep) {
  Estate& estate = context.estate;
  const v1::Terms terms = TermsOf(keep, context.surroundings.options);
  v1::Ballot ballot =
      Claiming("the number of replicas",
               terms.has_replicas() ? absl::StrCat(terms.replicas()) : "the default",
               "Give every rank the same.");
  const bool was_kept = estate.kept;
  absl::Status obstacle = keep.obstacle().empty() ? CheckRange("replicas", terms.replicas(), 0, 1)
                                                  : Refused(keep.obstacle());
  if (obstacle.ok()) obstacle = CheckRoomForTwins(context, terms);
  if (obstacle.ok() && !was_kept) obstacle = context.shard().GoPrivate();
  if (!obstacle.ok()) {
    *ballot.mutable_objection() = ToProto(obstacle);
  } else if (!was_kept) {
    SK_RETURN_IF_ERROR(context.generation.gatherer().Drain());
    context.shard().TakeArenaWeights();
    estate.kept = true;  // Another member may end the generation before this one has the decision.
  }
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, context.Poll(std::move(ballot)));
  v1::WorkerMessage message;
  v1::Kept& kept = *message.mutable_kept();
  if (decision.has_refusal()) {
    *kept.mutable_refusal() = decision.refusal();
    estate.kept = was_kept;
    if (!was_kept) context.shard().GoPublic();
  }
  context.reply(std::move(message));
  if (decision.has_refusal()) return absl::OkStatus();
  *estate.planned.emplace().mutable_terms() = terms;
  estate.planned->set_steps(context.store.progress().steps);
  return Aborted("the model is kept from now on.");
}

}  // namespace shardkeep
