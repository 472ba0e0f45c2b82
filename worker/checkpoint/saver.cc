#include "worker/checkpoint/saver.h"

#include "common/checkpoint/directory.h"
#include "common/wire.h"
#include "worker/checkpoint/writer.h"
#include "worker/step_context.h"

namespace shardkeep {
namespace {

CheckpointWriter WriterFor(const StepContext& context, const v1::Save& save) {
  const Generation& generation = context.generation;
  const ShardStore::Progress& progress = context.store.progress();
  CheckpointWriter writer{.entries = generation.entries(),
                          .tracked = progress.tracked,
                          .index = {.model = context.estate.spec.name,
                                    .level = context.estate.spec.level,
                                    .steps = progress.steps,
                                    .exact = progress.exact,
                                    .tensors = generation.catalog().tensors,
                                    .pieces = generation.catalog().pieces,
                                    .prefixed = generation.catalog().prefixed},
                          .keep_last = save.keep_last(),
                          .group = generation.everyone(),
                          .stop = context.term.stop_token()};
  for (int member = 0; member < generation.division().size(); ++member) {
    writer.index.parts.push_back(generation.division().cell(member).part());
    writer.index.stages.push_back(generation.division().cell(member).stage());
  }
  return writer;
}

std::string NoteOfHistories(ShardStore& store) {
  v1::Values values;
  for (int tensor = 0; tensor < store.plan().tensors(); ++tensor) {
    *values.add_histories() = store.tensor(tensor).past.ToWire();
  }
  return values.SerializeAsString();
}

// From the notes of all parts.
std::vector<v1::History> HistoriesIn(const v1::Decision& decision, const Catalog& catalog) {
  std::vector<v1::History> histories(catalog.tensors.size());
  for (int part = 0; part < std::ssize(catalog.entries); ++part) {
    v1::Values values;
    if (decision.notes().contains(part)) values.ParseFromString(decision.notes().at(part));
    const std::vector<Catalog::Entry>& entries = catalog.entries[part];
    for (int i = 0; i < values.histories_size() && i < std::ssize(entries); ++i) {
      if (entries[i].first) histories[entries[i].tensor] = values.histories(i);
    }
  }
  return histories;
}

}  // namespace

absl::Status Saver::Begin(const StepContext& context, const v1::Save& save, uint64_t version) {
  Await();
  context.shard().Drain();
  CheckpointWriter writer = WriterFor(context, save);
  v1::Ballot ballot =
      Claiming("where to save", save.directory(), "Give every rank the same directory.");
  const v1::Cell& cell = context.generation.cell();
  if (context.generation.leads_part()) {
    (*ballot.mutable_notes())[cell.part()] = NoteOfHistories(context.store);
  }
  // Of all that hold the same, the first writes it.
  auto snapshot = Snapshot::Pin(
      context.generation.holding().own, surroundings_.device, version,
      [&](int tensor) { return cell.shard_group() == 0 && writer.entries[tensor].first; });
  absl::StatusOr<std::filesystem::path> folder = std::filesystem::path();
  if (writer.group.self == 0) folder = BeginCheckpoint(save.directory(), writer.index.steps);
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
  writer.index.histories = HistoriesIn(decision, context.generation.catalog());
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
