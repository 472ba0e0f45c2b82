#include "worker/checkpoint/loader.h"

#include "absl/strings/str_join.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/reader.h"
#include "common/wire.h"
#include "worker/state_runs.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

// One member's try at one checkpoint.
class Attempt {
 public:
  Attempt(const StepContext& context, fs::path folder)
      : store_(context.store), model_(context.estate.spec.tensors), folder_(std::move(folder)) {}

  // The members share the shards out.
  absl::Status Verify() {
    SK_ASSIGN_OR_RETURN(index_, CheckpointIndex::Read(folder_));
    const auto matches = index_.Match(model_);
    SK_RETURN_IF_ERROR(WithContext("cannot load " + folder_.string(), matches.status()));
    matches_ = *matches;
    for (size_t at = store_.member(); at < index_.shards.size(); at += store_.plan().members()) {
      SK_RETURN_IF_ERROR(VerifyFile(folder_, index_.shards[at]));
    }
    return absl::OkStatus();
  }

  absl::Status Read(StagedLoad& staged, TrackedState& tracked, v1::Loaded& loaded) const {
    SK_ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder_, index_));
    staged = {.steps = index_.steps};
    for (int tensor = 0; tensor < std::ssize(model_); ++tensor) {
      if (matches_[tensor] < 0) continue;
      staged.writes.emplace_back().set_tensor(tensor);
      *staged.writes.back().mutable_history() = index_.histories[matches_[tensor]];
    }
    const auto moments = [&](int tensor) { return index_.histories[matches_[tensor]].moments(); };
    for (const StateRun& run : RunsOf(store_, moments)) {
      v1::Write& write = staged.writes.emplace_back();
      *write.mutable_range() = run.range;
      write.mutable_values()->resize(run.bytes());
      SK_RETURN_IF_ERROR(reader.Read(run.range.array(), matches_[run.tensor], run.tensor_offset,
                                     BytesIn(*write.mutable_values())));
    }
    loaded.set_path(folder_);
    loaded.set_steps(index_.steps);
    loaded.set_exact(index_.exact);
    loaded.set_borrowed(store_.member() >= std::ssize(index_.shards));
    SK_ASSIGN_OR_RETURN(const std::string state,
                        reader.ReadTracked(loaded.borrowed() ? 0 : store_.member()));
    return tracked.Assign(state);
  }

 private:
  ShardStore& store_;
  const Manifest& model_;
  const fs::path folder_;
  CheckpointIndex index_;
  std::vector<int> matches_;
};

// The decision is refused with the first member's failure, if any has one.
absl::StatusOr<v1::Decision> Share(const StepContext& context, const absl::Status& outcome,
                                   const std::string& announcement = "") {
  v1::Ballot ballot = Claiming("what comes next", "a load", "Load alike on every rank.");
  if (!outcome.ok()) *ballot.mutable_objection() = ToProto(outcome);
  ballot.set_announcement(announcement);
  return context.Poll(std::move(ballot));
}

absl::Status NoneLeft(const std::string& directory, const v1::Loaded& loaded) {
  if (loaded.passed_over().empty()) {
    return absl::NotFoundError(absl::StrCat("there is no checkpoint in ", directory, "."));
  }
  return Damaged("no checkpoint in ", directory,
                 " is whole: ", absl::StrJoin(loaded.passed_over(), "; "),
                 ". Restore the files, and see that every host can read them.");
}

}  // namespace

absl::StatusOr<std::optional<StagedLoad>> StageLoad(const StepContext& context,
                                                    const v1::Load& load) {
  absl::StatusOr<std::vector<fs::path>> folders = std::vector<fs::path>();
  if (context.store.member() == 0) folders = ListCheckpoints(load.directory());
  v1::WorkerMessage message;
  v1::Loaded& loaded = *message.mutable_loaded();
  StagedLoad staged;
  TrackedState tracked;
  for (size_t turn = 0;; ++turn) {
    const bool more = folders.ok() && turn < folders->size();
    SK_ASSIGN_OR_RETURN(v1::Decision decision,
                        Share(context, folders.status(), more ? (*folders)[turn].string() : ""));
    if (!decision.has_refusal() && decision.announcement().empty()) {
      *loaded.mutable_error() = ToProto(NoneLeft(load.directory(), loaded));
      break;
    }
    Attempt attempt(context, decision.announcement());
    if (!decision.has_refusal()) {
      SK_ASSIGN_OR_RETURN(decision, Share(context, attempt.Verify()));
    }
    if (!decision.has_refusal()) {
      SK_ASSIGN_OR_RETURN(decision, Share(context, attempt.Read(staged, tracked, loaded)));
    }
    if (decision.has_refusal() && absl::IsDataLoss(FromProto(decision.refusal()))) {
      loaded.add_passed_over(decision.refusal().message());
      continue;
    }
    if (decision.has_refusal()) *loaded.mutable_error() = decision.refusal();
    break;
  }
  const bool found = !loaded.has_error();
  if (found) context.ReplyTracked(tracked);
  context.reply(std::move(message));
  return found ? std::optional(std::move(staged)) : std::nullopt;
}

}  // namespace shardkeep
