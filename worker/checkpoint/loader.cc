#include "worker/checkpoint/loader.h"

#include <set>

#include "absl/strings/str_join.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/reader.h"
#include "common/sharding/wire.h"
#include "worker/checkpoint/choice.h"
#include "worker/checkpoint/lineage_table.h"
#include "worker/checkpoint/shard_writer.h"
#include "worker/state/claims.h"
#include "worker/state/state_runs.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

// Returns the model's tensors with the names and shapes that they must have in the checkpoint.
absl::StatusOr<Manifest> AsStored(Manifest tensors, const v1::Load& load) {
  std::set<std::string> names;
  for (TensorSpec& tensor : tensors) {
    if (const auto origin = load.origins().find(tensor.name); origin != load.origins().end()) {
      if (origin->second.transposed()) {
        if (tensor.shape.size() != 2 || (!tensor.strides.empty() && tensor.strides[1] != 1)) {
          return Invalid("\"", tensor.name, "\" is not a row-major matrix. Do not transpose it.");
        }
        std::swap(tensor.shape[0], tensor.shape[1]);
        tensor.strides.clear();
      }
      tensor.name = origin->second.name();
      tensor.aliases.clear();
    }
    if (!names.insert(tensor.name).second) {
      return Invalid("two tensors are to be loaded from \"", tensor.name, "\". Name it once.");
    }
  }
  return tensors;
}

// One member's attempt to load one checkpoint.
class Attempt {
 public:
  Attempt(const v1::Load& load, const ModelSpec& spec, const ModelMembers& members,
          ShardStore& store, fs::path folder)
      : load_(load), spec_(spec), members_(members), store_(store), folder_(std::move(folder)) {}

  const CheckpointIndex& index() const { return index_; }

  // Checks the index and some of the files. The members divide the files among themselves.
  absl::Status Verify() {
    SK_ASSIGN_OR_RETURN(index_, CheckpointIndex::Read(folder_));
    SK_ASSIGN_OR_RETURN(const Manifest wanted, AsStored(members_.catalog().tensors, load_));
    const auto matches = index_.Match(wanted);
    SK_RETURN_IF_ERROR(WithContext("cannot load " + folder_.string(), matches.status()));
    for (const Catalog::Entry& entry : members_.entries()) {
      matches_.push_back(entry.tensor < 0 ? -1 : (*matches)[entry.tensor]);
    }
    const PeerGroup& everyone = members_.everyone();
    for (size_t at = everyone.self; at < index_.shards.size(); at += everyone.ranks.size()) {
      SK_RETURN_IF_ERROR(VerifyFile(folder_, index_.shards[at]));
    }
    return absl::OkStatus();
  }

  absl::Status Read(StagedLoad& staged) const {
    v1::Loaded& loaded = staged.loaded;
    SK_ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder_, index_));
    staged.writes.clear();
    for (int tensor = 0; tensor < std::ssize(matches_); ++tensor) {
      if (matches_[tensor] < 0) continue;
      staged.writes.emplace_back().set_tensor(tensor);
      *staged.writes.back().mutable_history() = index_.histories[matches_[tensor]];
    }
    const auto moments = [&](int tensor) { return index_.histories[matches_[tensor]].moments(); };
    for (const StateRun& run : RunsOf(store_, moments)) {
      v1::Write& write = staged.writes.emplace_back();
      *write.mutable_range() = run.range;
      write.mutable_values()->resize(run.bytes());
      SK_RETURN_IF_ERROR(ReadRun(reader, run, BytesIn(*write.mutable_values())));
    }
    loaded.set_path(folder_);
    loaded.set_steps(index_.steps);
    loaded.set_exact(index_.exact);
    SK_ASSIGN_OR_RETURN(const std::string state, ReadTracked(reader, loaded));
    return staged.tracked.Assign(state);
  }

 private:
  absl::Status ReadRun(CheckpointReader& reader, const StateRun& run,
                       std::span<std::byte> values) const {
    const TensorSpec& tensor = spec_.tensors[run.tensor];
    const int stored = matches_[run.tensor];
    const auto origin = load_.origins().find(tensor.name);
    const auto read = [&](int64_t offset, std::span<std::byte> target) {
      return origin != load_.origins().end() && origin->second.transposed()
                 ? reader.ReadTransposed(run.range.array(), stored, offset, target)
                 : reader.Read(run.range.array(), stored, offset, target);
    };
    if (tensor.dtype == DType::kState) {
      const int64_t left = index_.tensors[stored].elements() - run.tensor_offset;
      return read(run.tensor_offset, values.first(std::clamp<int64_t>(left, 0, run.bytes())));
    }
    if (!tensor.portion) return read(run.tensor_offset, values);
    const Box piece{tensor.portion->origin, tensor.shape};
    const int64_t width = SizeOf(run.dtype);
    for (const Box::Run& row : piece.RunsIn(Box::Of(tensor.portion->whole), run.tensor_offset,
                                            run.tensor_offset + run.range.count())) {
      SK_RETURN_IF_ERROR(read(
          row.outer, values.subspan((row.inner - run.tensor_offset) * width, row.count * width)));
    }
    return absl::OkStatus();
  }

  bool HasSameParts() const {
    const Division& division = members_.division();
    if (division.parts() == 1 && !index_.divided()) return true;
    bool same = division.size() == std::ssize(index_.parts);
    for (int member = 0; same && member < division.size(); ++member) {
      same = division.cell(member).part() == index_.parts[member] &&
             division.cell(member).stage() == index_.stages[member];
    }
    return same;
  }

  absl::StatusOr<std::string> ReadTracked(const CheckpointReader& reader,
                                          v1::Loaded& loaded) const {
    const int self = members_.everyone().self;
    loaded.clear_stage_bytes();
    loaded.set_borrowed(!HasSameParts() || self >= std::ssize(index_.shards));
    if (HasSameParts()) return reader.ReadTracked(loaded.borrowed() ? 0 : self);
    std::string states;
    for (const int shard : index_.StageLeaders()) {
      // With prefixes, the same names mean other tensors in other stages.
      if (index_.prefixed && index_.stages[shard] != members_.cell().stage()) continue;
      SK_ASSIGN_OR_RETURN(const std::string state, reader.ReadTracked(shard));
      loaded.add_stage_bytes(std::ssize(state));
      states += state;
    }
    return states;
  }

  const v1::Load& load_;
  const ModelSpec& spec_;
  const ModelMembers& members_;
  ShardStore& store_;
  const fs::path folder_;
  CheckpointIndex index_;
  std::vector<int> matches_;  // For each of this member's tensors, its index in the checkpoint.
};

// Holds a vote that is refused with the first member's failure, if any member has failed.
absl::StatusOr<v1::Decision> Share(const CastVote& vote, const absl::Status& outcome,
                                   const std::string& announcement = "") {
  v1::Ballot ballot = Claiming("what comes next", "a load", "Load alike on every rank.");
  if (!outcome.ok()) *ballot.mutable_objection() = ToProto(outcome);
  ballot.set_announcement(announcement);
  return vote(std::move(ballot));
}

absl::Status NoneLeft(const std::string& directory, const v1::Loaded& loaded) {
  if (loaded.passed_over().empty()) {
    return absl::NotFoundError(absl::StrCat("there is no checkpoint in ", directory, "."));
  }
  return Damaged("no checkpoint in ", directory,
                 " is whole: ", absl::StrJoin(loaded.passed_over(), "; "),
                 ". Restore the files, and see that every host can read them.");
}

using Choices = std::vector<absl::StatusOr<fs::path>>;

absl::StatusOr<Choices> ChoicesFor(const v1::Load& load, const ModelSpec& spec,
                                   const ModelMembers& members) {
  Seeker seeker{IndexOfModel(spec, members), !load.origins().empty()};
  SK_ASSIGN_OR_RETURN(seeker.model.tensors, AsStored(seeker.model.tensors, load));
  seeker.model.lineage = LineageTable::Get().Find(LineageTable::Key::Of(members.everyone()));
  return ChooseCheckpoints(load.directory(), seeker);
}

}  // namespace

absl::StatusOr<StagedLoad> StageLoad(const v1::Load& load, const ModelSpec& spec,
                                     const ModelMembers& members, ShardStore& store,
                                     const CastVote& vote) {
  const bool first = members.everyone().self == 0;
  const absl::StatusOr<Choices> choices = first ? ChoicesFor(load, spec, members) : Choices();
  StagedLoad staged;
  v1::Loaded& loaded = staged.loaded;
  for (size_t turn = 0;; ++turn) {
    absl::StatusOr<fs::path> choice = fs::path();
    if (!choices.ok()) choice = choices.status();
    if (choices.ok() && turn < choices->size()) choice = (*choices)[turn];
    SK_ASSIGN_OR_RETURN(v1::Decision decision,
                        Share(vote, choice.status(), choice.value_or(fs::path())));
    const fs::path folder = decision.announcement();
    if (!decision.has_refusal() && folder.empty()) {
      *loaded.mutable_error() = ToProto(NoneLeft(load.directory(), loaded));
      break;
    }
    Attempt attempt(load, spec, members, store, folder);
    if (!decision.has_refusal()) {
      SK_ASSIGN_OR_RETURN(decision, Share(vote, attempt.Verify()));
    }
    if (!decision.has_refusal()) {
      SK_ASSIGN_OR_RETURN(decision, Share(vote, attempt.Read(staged)));
    }
    if (!decision.has_refusal()) {
      if (first) RecordIntegrity(folder, Integrity::kIntact);
      LineageTable::Get().NoteLoad(LineageTable::Key::Of(members.everyone()), attempt.index());
      break;
    }
    // One that cannot be read just now may well be intact, so only damage lets an older one in.
    if (!absl::IsDataLoss(FromProto(decision.refusal()))) {
      *loaded.mutable_error() = decision.refusal();
      break;
    }
    if (first && !folder.empty()) RecordIntegrity(folder, Integrity::kDamaged);
    loaded.add_passed_over(decision.refusal().message());
  }
  return staged;
}

}  // namespace shardkeep
