#include "worker/checkpoint/destinations.h"

#include <sys/utsname.h>
#include <unistd.h>

#include "common/base/digest.h"
#include "common/checkpoint/directory.h"
#include "common/sharding/wire.h"
#include "worker/peers/registration.h"
#include "worker/state/claims.h"

namespace shardkeep {
namespace {

// A script may save into a new directory every time. It then lets go of the oldest.
constexpr size_t kMostLocks = 8;
constexpr int kLineageNote = 0;
constexpr absl::string_view kProbeText = "probe";

v1::Ballot BallotOn(const absl::Status& outcome) {
  v1::Ballot ballot;
  if (!outcome.ok()) *ballot.mutable_objection() = ToProto(outcome);
  return ballot;
}

// Every worker that knew the lineage has been replaced. The state is that of this job's last save.
void InheritLineage(const Destinations::Request& request, v1::Lineage& lineage) {
  const auto stored = ListCheckpoints(request.directory);
  if (!stored.ok()) return;
  const CheckpointIndex& model = request.index;
  const auto last = std::ranges::find_if(*stored, [&](const StoredCheckpoint& checkpoint) {
    return checkpoint.index.ok() && checkpoint.index->model == model.model;
  });
  if (last != stored->end() && last->index->job == model.job && last->index->steps <= model.steps) {
    Descend(lineage, *last->index);
  }
}

absl::Status WriteProbe(const std::filesystem::path& folder, int member) {
  SK_RETURN_IF_ERROR(DraftCheckpoint::AwaitVisible(folder));
  SK_ASSIGN_OR_RETURN(FileWriter file, FileWriter::Create(folder / NameOfShard(member)));
  SK_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(kProbeText))));
  return file.Finish().status();
}

absl::Status AwaitProbes(const DraftCheckpoint& draft, int members) {
  for (int member = 0; member < members; ++member) {
    SK_RETURN_IF_ERROR(draft.AwaitShard({NameOfShard(member), std::ssize(kProbeText)}));
  }
  return absl::OkStatus();
}

}  // namespace

DirectoryLock::Owner LockOwnerOf(const WorkerOptions& options, uint64_t run) {
  utsname system{};
  uname(&system);
  // A name is unique only on its coordinator, and a loopback address only on its host.
  const std::string coordinator = options.coordinator.ToString();
  Digest job = Digest().AddText(options.job).AddText(coordinator);
  if (IsLoopback(options.coordinator).value_or(false)) job.AddText(HostId(system.nodename));
  return {job.value(), run,
          absl::StrCat("\"", options.job, "\" of the coordinator at ", coordinator,
                       ", through process ", getpid(), " on ", system.nodename)};
}

Destinations::~Destinations() {
  if (key_) LineageTable::Get().Forget(*key_);
}

absl::StatusOr<v1::Decision> Destinations::Probe(const Request& request, const CastVote& vote) {
  SK_ASSIGN_OR_RETURN(v1::Decision decision, Agree(request, vote));
  if (decision.has_refusal() || request.directory.empty()) return decision;
  const PeerGroup& everyone = request.members.everyone();
  absl::StatusOr<std::unique_ptr<DraftCheckpoint>> draft = nullptr;
  if (everyone.self == 0) draft = BeginDraft(request.directory, request.index);
  v1::Ballot ballot = BallotOn(draft.status());
  if (draft.ok() && *draft) ballot.set_announcement((*draft)->folder());
  SK_ASSIGN_OR_RETURN(decision, vote(std::move(ballot)));
  if (decision.has_refusal()) return decision;
  if (everyone.self + 1 == std::ssize(everyone.ranks)) JoinLock(request.directory, request.index);
  const absl::Status written = WithContext(
      absl::StrCat("rank ", everyone.own_rank(), " cannot save into ", request.directory),
      WriteProbe(decision.announcement(), everyone.self));
  SK_ASSIGN_OR_RETURN(decision, vote(BallotOn(written)));
  if (decision.has_refusal()) return decision;
  probed_ = request.directory;
  const int members = request.members.division().size();
  return vote(BallotOn(*draft ? AwaitProbes(**draft, members) : absl::OkStatus()));
}

absl::StatusOr<v1::Decision> Destinations::Agree(const Request& request, const CastVote& vote) {
  key_ = LineageTable::Key::Of(request.members.everyone());
  v1::Lineage& lineage = request.index.lineage;
  lineage = LineageTable::Get().Find(*key_);
  v1::Ballot ballot =
      Claiming("where to save", request.directory.empty() ? "nowhere" : request.directory,
               "Give every rank the same directory.");
  // A member that knows the run tells those that have joined. Otherwise the first one names it.
  if (lineage.run() != 0) {
    (*ballot.mutable_notes())[kLineageNote] = lineage.SerializeAsString();
  } else {
    lineage.set_run(RandomId());
    ballot.set_announcement(lineage.SerializeAsString());
  }
  SK_ASSIGN_OR_RETURN(v1::Decision decision, vote(std::move(ballot)));
  if (decision.has_refusal()) return decision;
  const bool known = decision.notes().contains(kLineageNote);
  lineage.ParseFromString(known ? decision.notes().at(kLineageNote) : decision.announcement());
  if (!known && request.kept && request.members.everyone().self == 0) {
    InheritLineage(request, lineage);
  }
  LineageTable::Get().Store(*key_, lineage);
  return decision;
}

absl::StatusOr<std::unique_ptr<DraftCheckpoint>> Destinations::BeginDraft(
    const std::string& directory, const CheckpointIndex& index) {
  SK_ASSIGN_OR_RETURN(const DirectoryLock* lock,
                      Hold(directory, index.lineage.run(), Role::kContender));
  SK_RETURN_IF_ERROR(LineageTable::Get().NoteSave(*key_, index, RealPath(directory), opened_ns_));
  return DraftCheckpoint::Begin(*lock, index.steps);
}

void Destinations::JoinLock(const std::string& directory, const CheckpointIndex& index) {
  // If this member cannot write there, its shard will say so.
  Hold(directory, index.lineage.run(), Role::kDeputy).IgnoreError();
}

absl::StatusOr<const DirectoryLock*> Destinations::Hold(const std::string& directory, uint64_t run,
                                                        Role role) {
  const auto found = std::ranges::find(locks_, directory, [](auto& entry) { return entry.first; });
  if (found != locks_.end()) {
    if (found->second->held()) return found->second.get();
    locks_.erase(found);
  }
  const DirectoryLock::Owner owner = LockOwnerOf(options_, run);
  SK_ASSIGN_OR_RETURN(auto lock, role == Role::kContender ? DirectoryLock::Acquire(directory, owner)
                                                          : DirectoryLock::Join(directory, owner));
  if (locks_.size() == kMostLocks) {
    locks_.erase(locks_.begin() + (locks_.front().first == probed_ ? 1 : 0));
  }
  return locks_.emplace_back(directory, std::move(lock)).second.get();
}

}  // namespace shardkeep
