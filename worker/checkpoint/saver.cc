#include "worker/checkpoint/saver.h"

#include "common/checkpoint/directory.h"
#include "common/wire.h"
#include "worker/checkpoint/writer.h"
#include "worker/step_context.h"

namespace shardkeep {
namespace {

CheckpointWriter WriterFor(const StepContext& context, const v1::Save& save) {
  const ModelSpec& spec = context.estate.spec;
  const ShardStore::Progress& progress = context.store.progress();
  CheckpointWriter writer{.tracked = progress.tracked,
                          .index = {.model = spec.name,
                                    .level = spec.level,
                                    .steps = progress.steps,
                                    .exact = progress.exact},
                          .keep_last = save.keep_last(),
                          .group = context.generation.group(),
                          .stop = context.term.stop_token()};
  for (int tensor = 0; tensor < std::ssize(spec.tensors); ++tensor) {
    writer.names.push_back(spec.tensors[tensor].name);
    if (spec.tensors[tensor].dtype == DType::kByte) continue;
    writer.index.tensors.push_back(spec.tensors[tensor]);
    writer.index.histories.push_back(context.store.tensor(tensor).past.ToWire());
  }
  return writer;
}

}  // namespace

absl::Status Saver::Begin(const StepContext& context, const v1::Save& save, uint64_t version) {
  Await();
  context.shard().Drain();
  CheckpointWriter writer = WriterFor(context, save);
  v1::Ballot ballot =
      Claiming("where to save", save.directory(), "Give every rank the same directory.");
  auto snapshot = Snapshot::Pin(context.generation.holding().own, version);
  absl::StatusOr<std::filesystem::path> folder = std::filesystem::path();
  if (context.store.member() == 0) folder = BeginCheckpoint(save.directory(), writer.index.steps);
  if (snapshot.ok() && folder.ok()) {
    ballot.set_announcement(*folder);
  } else {
    *ballot.mutable_objection() = ToProto(folder.ok() ? snapshot.status() : folder.status());
  }
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, context.Poll(std::move(ballot)));
  const absl::Status refusal =
      decision.has_refusal() ? FromProto(decision.refusal()) : absl::OkStatus();
  if (refusal.ok()) snapshot_ = writer.snapshot = *std::move(snapshot);
  writer.folder = decision.announcement();
  context.ReplyDone();

  thread_ = std::thread(
      [this, save, refusal, reply = context.reply, writer = std::move(writer)]() mutable {
        Telemetry& telemetry = surroundings_.telemetry;
        const int64_t start_ns = NowNs();
        absl::SleepFor(surroundings_.options.delays[kCheckpoint]);
        const absl::Status status = refusal.ok() ? writer.Write() : refusal;
        telemetry.timeline.AddSpan(kCheckpoint, {start_ns, NowNs()}, writer.bytes_written);
        if (save.scheduled() && !absl::IsAborted(status)) saved_steps_ = writer.index.steps;
        v1::WorkerMessage message;
        message.mutable_saved()->set_id(save.id());
        if (status.ok()) {
          telemetry.checkpoint_step = writer.index.steps;
          telemetry.checkpoint_unix_seconds = absl::ToUnixSeconds(absl::Now());
          message.mutable_saved()->set_path(FinalName(writer.folder));
        } else {
          ++telemetry.checkpoint_failures;
          *message.mutable_saved()->mutable_error() = ToProto(status);
        }
        reply(std::move(message));
      });
  return absl::OkStatus();
}

void Saver::Await() {
  if (thread_.joinable()) thread_.join();
}

void Saver::Unpin() {
  if (const auto snapshot = snapshot_.lock()) snapshot->Unpin();
}

void Saver::Abandon() {
  if (const auto snapshot = snapshot_.lock()) snapshot->Abandon();
}

}  // namespace shardkeep
