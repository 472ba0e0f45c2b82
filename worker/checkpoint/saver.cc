#include "worker/checkpoint/saver.h"

#include "common/sharding/wire.h"
#include "worker/checkpoint/writer.h"

namespace shardkeep {

absl::StatusOr<v1::Decision> Saver::Probe(const std::string& directory, const ModelSpec& spec,
                                          const ModelMembers& members, const CastVote& vote) {
  if (!directory.empty()) Await();
  CheckpointIndex index = IndexOfModel(spec, members);
  return destinations_.Probe({directory, members, index}, vote);
}

absl::Status Saver::Begin(const v1::Save& save, const Source& source, const CastVote& vote,
                          std::stop_token stop, Reply reply) {
  Await();
  source.shard->Drain();
  const ModelMembers& members = source.members;
  ShardStore& store = source.shard->store();
  CheckpointWriter writer{.shard = ShardWriter(members, members.everyone().self, store),
                          .index = IndexOfModel(source.spec, members),
                          .keep_last = save.keep_last(),
                          .group = members.everyone(),
                          .stop = std::move(stop)};
  writer.index.steps = store.progress().steps;
  writer.index.exact = store.progress().exact;
  v1::Ballot ballot;
  if (members.leads_part()) {
    (*ballot.mutable_notes())[members.cell().part()] = store.Histories().SerializeAsString();
  }
  auto snapshot =
      Snapshot::Pin(source.shard, *options_.backend.device, source.version, writer.shard.runs());
  if (!snapshot.ok()) *ballot.mutable_objection() = ToProto(snapshot.status());
  ballot.set_announcement(absl::StrCat(RandomId()));
  SK_ASSIGN_OR_RETURN(
      v1::Decision decision,
      destinations_.Agree({save.directory(), members, writer.index, source.kept}, vote));
  if (!decision.has_refusal()) {
    SK_ASSIGN_OR_RETURN(decision, vote(std::move(ballot)));
  }
  const absl::Status refusal =
      decision.has_refusal() ? FromProto(decision.refusal()) : absl::OkStatus();
  if (refusal.ok()) {
    snapshot_ = writer.snapshot = *std::move(snapshot);
    writer.key = decision.announcement();
    for (int part = 0; part < members.division().parts(); ++part) {
      if (!decision.notes().contains(part)) continue;
      AddHistories(writer.index, members.catalog(), part, decision.notes().at(part));
    }
  }
  v1::WorkerMessage done;
  done.mutable_done();
  reply(std::move(done));

  thread_ = std::thread([this, save, refusal, reply = std::move(reply),
                         writer = std::move(writer)]() mutable {
    const int64_t start_ns = telemetry_.checkpoint_began_ns = NowNs();
    const absl::Status status =
        refusal.ok() ? writer.Write(destinations_, save.directory(), options_.delays[kCheckpoint])
                     : refusal;
    telemetry_.timeline.AddSpan(kCheckpoint, {start_ns, NowNs()}, writer.bytes_written);
    telemetry_.checkpoint_began_ns = 0;
    reply(Conclude(save, status, {writer.index.steps, writer.folder}));
  });
  return absl::OkStatus();
}

v1::WorkerMessage Saver::Conclude(const v1::Save& save, const absl::Status& status,
                                  const Completed& checkpoint) {
  if (save.scheduled() && !absl::IsAborted(status)) saved_steps_ = checkpoint.steps;
  v1::WorkerMessage message;
  message.mutable_saved()->set_id(save.id());
  if (!status.ok()) {
    ++telemetry_.checkpoint_failures;
    *message.mutable_saved()->mutable_error() = ToProto(status);
    return message;
  }
  telemetry_.checkpoint_step = checkpoint.steps;
  telemetry_.checkpoint_unix_seconds = absl::ToUnixSeconds(absl::Now());
  message.mutable_saved()->set_path(checkpoint.path);
  return message;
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
