#include "worker/checkpoint/choice.h"

#include <algorithm>
#include <functional>
#include <set>

#include "common/checkpoint/directory.h"

namespace shardkeep {
namespace {

using Candidates = std::vector<StoredCheckpoint>;

// If any candidate passes the test, this drops those that fail it and returns true.
bool NarrowTo(Candidates& candidates, const std::function<bool(const CheckpointIndex&)>& test) {
  const auto passes = [&](const StoredCheckpoint& one) {
    return one.index.ok() && test(*one.index);
  };
  if (std::ranges::none_of(candidates, passes)) return false;
  std::erase_if(candidates, [&](const auto& one) { return one.index.ok() && !passes(one); });
  return true;
}

bool IsDividedAlike(const CheckpointIndex& one, const CheckpointIndex& other) {
  return std::ranges::max(one.parts) == std::ranges::max(other.parts) &&
         std::ranges::max(one.stages) == std::ranges::max(other.stages);
}

bool DescendsFrom(const CheckpointIndex& index, uint64_t run) {
  return std::ranges::count(index.lineage.ancestors(), run, &v1::Lineage::Ancestor::run) != 0;
}

// Returns the runs that have saved a model of that name.
std::set<uint64_t> RunsNamed(const Candidates& candidates, const std::string& name) {
  std::set<uint64_t> runs;
  for (const StoredCheckpoint& one : candidates) {
    if (one.index.ok() && one.index->model == name) runs.insert(one.index->lineage.run());
  }
  return runs;
}

// A model's name is by default its class, which differs between frameworks, and between a whole
// model and its stages. An older checkpoint of a compiled model has the wrapper's class. Only there
// may a sole other name be taken for the same model's.
absl::Status CheckOtherNames(const Candidates& candidates, const Seeker& seeker) {
  const StoredCheckpoint* newest = nullptr;
  std::set<std::string> names;
  for (const StoredCheckpoint& candidate : candidates) {
    if (!candidate.index.ok()) continue;
    if (newest == nullptr) newest = &candidate;
    names.insert(candidate.index->model);
  }
  const CheckpointIndex& index = *newest->index;
  const bool is_wrapper = index.model == "OptimizedModule" || index.model == "CheckpointWrapper";
  if (names.size() == 1 && (is_wrapper || seeker.foreign || !IsDividedAlike(index, seeker.model))) {
    return absl::OkStatus();
  }
  return Refused(newest->path.parent_path().string(), " has no checkpoint of \"",
                 seeker.model.model, "\", but has one of another model, \"", index.model,
                 "\". If that is this model, give it that name, or load ", newest->path.string(),
                 " itself. Otherwise use another directory.");
}

absl::Status NarrowToOwn(Candidates& candidates, const Seeker& seeker) {
  const CheckpointIndex& model = seeker.model;
  const std::set<uint64_t> runs = RunsNamed(candidates, model.model);
  // The training may have gone on under another name on another mesh.
  NarrowTo(candidates, [&](const CheckpointIndex& index) {
    const auto continues = std::bind_front(DescendsFrom, std::cref(index));
    return index.model == model.model ||
           (!IsDividedAlike(index, model) && std::ranges::any_of(runs, continues));
  });
  // If nothing fits, loading the newest fails and names the tensor that differs.
  if (!NarrowTo(candidates, [&](const auto& index) { return index.Match(model.tensors).ok(); })) {
    return absl::OkStatus();
  }
  const auto is_own = [&](const CheckpointIndex& index) {
    return index.IsInLineage(model.lineage);
  };
  if (runs.empty() && !NarrowTo(candidates, is_own)) return CheckOtherNames(candidates, seeker);
  // A model that has saved here knows its checkpoints from those of a namesake.
  if (const uint64_t run = model.lineage.run(); run != 0 && runs.contains(run)) {
    NarrowTo(candidates,
             [&](const auto& index) { return is_own(index) || DescendsFrom(index, run); });
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<absl::StatusOr<std::filesystem::path>>> ChooseCheckpoints(
    const std::filesystem::path& path, const Seeker& seeker) {
  std::vector<absl::StatusOr<std::filesystem::path>> chosen;
  if (IsCheckpoint(path)) {
    chosen.emplace_back(path);
    return chosen;
  }
  SK_ASSIGN_OR_RETURN(Candidates candidates, ListCheckpoints(path));
  SK_RETURN_IF_ERROR(NarrowToOwn(candidates, seeker));
  for (const StoredCheckpoint& candidate : candidates) {
    if (candidate.index.ok()) {
      chosen.emplace_back(candidate.path);
    } else {
      chosen.emplace_back(candidate.index.status());
    }
  }
  return chosen;
}

}  // namespace shardkeep
