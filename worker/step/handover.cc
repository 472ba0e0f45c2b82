#include "worker/step/handover.h"

#include "common/base/limits.h"
#include "worker/peers/layout_source.h"
#include "worker/state/state_runs.h"

namespace shardkeep {

constexpr absl::string_view kCannotHandOver = "cannot hand the arena to the trainer";

void Handover::Describe(ShardVersion version, v1::Opened& opened) {
  opened.set_plan_digest(plane_.plan().digest());
  opened.set_members(plane_.plan().members());
  opened.set_member(plane_.store().member());
  opened.set_parts(plane_.members().division().parts());
  opened.set_version(ToWire(version));
  opened.set_steps(plane_.store().progress().steps);
}

// `opened` is a part of `message`.
absl::Status Handover::SendWithArena(v1::WorkerMessage& message, v1::Opened& opened) {
  const SharedArena& shared = plane_.store().shared();
  opened.set_arena_bytes(std::ssize(shared.buffer->bytes()));
  model_.trainers_fences.insert(shared.fences);
  if (options_.backend.handoff) {
    opened.set_handoff_key(options_.backend.handoff->Put(shared));
    trainer_.Send(message);
  } else {
    if (shared.fences) {
      SK_ASSIGN_OR_RETURN(*opened.mutable_fences(), shared.fences->Export());
    }
    SK_ASSIGN_OR_RETURN(const LocalListener listener, LocalListener::Create());
    opened.set_arena_socket(listener.name());
    trainer_.Send(message);
    SK_ASSIGN_OR_RETURN(const LocalSocket socket,
                        listener.Accept(options_.connect_timeout, scope_.interrupt));
    char carrier = 0;
    SK_RETURN_IF_ERROR(socket.Send(BytesOf(carrier), shared.buffer->Export()));
  }
  model_.trainers_arena = shared.buffer;
  model_.trainers_plan = plane_.plan().digest();
  return absl::OkStatus();
}

// Overwrites the arena's weights with the owners' private ones, by reads and not by collectives.
absl::Status Handover::RefreshAlone(ShardVersion version) {
  const Plan& plan = plane_.plan();
  Device& device = *options_.backend.device;
  LayoutSource source(plan, plane_.group(), version, &plane_.shards(), scope_.peers, lease_);
  const std::unique_ptr<Stream> stream = device.NewStream();
  SK_ASSIGN_OR_RETURN(HostBridge bridge, HostBridge::Create(device, *stream));
  std::vector<std::byte> buffer(kMaxRangeElements * sizeof(float));
  for (int bucket = 0; bucket < plan.bucket_count(); ++bucket) {
    if (!plane_.store().IsExposed(bucket)) continue;
    const Bucket& layout = plan.buckets()[bucket];
    std::byte* target = plane_.store().BucketWeights(bucket).data();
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

absl::Status Handover::AnswerOpen(bool inherited, ShardVersion version) {
  v1::WorkerMessage message;
  Describe(version, *message.mutable_opened());
  message.mutable_opened()->set_inherited(inherited);
  return WithContext(kCannotHandOver, SendWithArena(message, *message.mutable_opened()));
}

absl::Status Handover::AnswerResume(const v1::Resume& resume, ShardVersion version,
                                    Sequencer& sequencer) {
  const Plan& plan = plane_.plan();
  const bool same_memory = model_.trainers_arena.lock() == plane_.store().shared().buffer;
  const bool same_arena = same_memory && model_.trainers_plan == plan.digest();
  if (same_memory) SK_RETURN_IF_ERROR(trainer_.AwaitFence(Plan::kStepFence));
  if (plane_.on_gpu()) {
    // A reused arena may hold old data where this plan expects zeros.
    const auto zeros =
        plane_.store().ArenaBytes(plan.zeros_offset(), plan.halves_offset() - plan.zeros_offset());
    plane_.first_lane().stream->Accumulate(
        {{reinterpret_cast<float*>(zeros.data()), std::ssize(zeros) / int64_t{sizeof(float)}, 0}});
  }
  SK_RETURN_IF_ERROR(plane_.gatherer().Drain());
  plane_.fetcher().Pause();
  plane_.shard().pending_writes().Clear();
  if (!resume.has_gradients()) plane_.store().ForgetGradients();
  if (!same_arena || !resume.has_weights()) {
    SK_ASSIGN_OR_RETURN(const bool refreshed, sequencer.RefreshWeights());
    if (!refreshed) SK_RETURN_IF_ERROR(RefreshAlone(version));
  }

  const ShardStore::Progress& progress = plane_.store().progress();
  trainer_.SendTracked(progress.tracked);
  v1::WorkerMessage message;
  v1::Resumed& resumed = *message.mutable_resumed();
  Describe(version, *resumed.mutable_opened());
  resumed.set_generation(scope_.number);
  resumed.set_borrowed(progress.borrowed);
  resumed.set_saved_steps(model_.saved_steps);
  if (!same_arena)
    return WithContext(kCannotHandOver, SendWithArena(message, *resumed.mutable_opened()));
  trainer_.Send(std::move(message));
  return absl::OkStatus();
}

}  // namespace shardkeep
