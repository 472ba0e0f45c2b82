#include "worker/checkpoint/saver.h"

#include "common/checkpoint/directory.h"
#include "common/sharding/wire.h"
#include "worker/checkpoint/writer.h"
#include "worker/state/claims.h"

namespace shardkeep {
namespace {

CheckpointWriter WriterFor(const v1::Save& save, const Saver::Source& source,
                           std::stop_token stop) {
  const ModelMembers& members = source.members;
  const ShardStore::Progress& progress = source.shard->store().progress();
  CheckpointWriter writer{.entries = members.entries(),
                          .tracked = progress.tracked,
                          .index = {.model = source.spec.name,
                                    .level = source.spec.level,
                                    .steps = progress.steps,
                                    .exact = progress.exact,
                                    .tensors = members.catalog().tensors,
                                    .pieces = members.catalog().pieces,
                                    .prefixed = members.catalog().prefixed},
                          .keep_last = save.keep_last(),
                          .group = members.everyone(),
                          .stop = std::move(stop)};
  for (int member = 0; member < members.division().size(); ++member) {
    writer.index.parts.push_back(members.division().cell(member).part());
    writer.index.stages.push_back(members.division().cell(member).stage());
  }
  return writer;
}

// Collects the tensors' histories from the notes that each part has put on its ballot.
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

absl::Status Saver::Begin(const v1::Save& save, const Source& source, const CastVote& vote,
                          std::stop_token stop, Reply reply) {
  Await();
  source.shard->Drain();
  CheckpointWriter writer = WriterFor(save, source, std::move(stop));
  v1::Ballot ballot =
      Claiming("where to save", save.directory(), "Give every rank the same directory.");
  const v1::Cell& cell = source.members.cell();
  if (source.members.leads_part()) {
    (*ballot.mutable_notes())[cell.part()] = source.shard->store().Histories().SerializeAsString();
  }
  // If several members hold the same values, only the first writes them.
  auto snapshot = Snapshot::Pin(
      source.shard, *options_.backend.device, source.version,
      [&](int tensor) { return cell.shard_group() == 0 && writer.entries[tensor].first; });
  absl::StatusOr<std::filesystem::path> folder = std::filesystem::path();
  if (writer.group.self == 0) folder = BeginCheckpoint(save.directory(), writer.index.steps);
  if (snapshot.ok() && folder.ok()) {
    ballot.set_announcement(*folder);
  } else {
    *ballot.mutable_objection() = ToProto(folder.ok() ? snapshot.status() : folder.status());
  }
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, vote(std::move(ballot)));
  const absl::Status refusal =
      decision.has_refusal() ? FromProto(decision.refusal()) : absl::OkStatus();
  if (refusal.ok()) snapshot_ = writer.snapshot = *std::move(snapshot);
  writer.folder = decision.announcement();
  writer.index.histories = HistoriesIn(decision, source.members.catalog());
  v1::WorkerMessage done;
  done.mutable_done();
  reply(std::move(done));

  thread_ = std::thread(
      [this, save, refusal, reply = std::move(reply), writer = std::move(writer)]() mutable {
        const int64_t start_ns = NowNs();
        absl::SleepFor(options_.delays[kCheckpoint]);
        const absl::Status status = refusal.ok() ? writer.Write() : refusal;
        telemetry_.timeline.AddSpan(kCheckpoint, {start_ns, NowNs()}, writer.bytes_written);
        if (save.scheduled() && !absl::IsAborted(status)) saved_steps_ = writer.index.steps;
        v1::WorkerMessage message;
        message.mutable_saved()->set_id(save.id());
        if (status.ok()) {
          telemetry_.checkpoint_step = writer.index.steps;
          telemetry_.checkpoint_unix_seconds = absl::ToUnixSeconds(absl::Now());
          message.mutable_saved()->set_path(FinalName(writer.folder));
        } else {
          ++telemetry_.checkpoint_failures;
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
