#include "common/sharding/catalog.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/status.h"

namespace shardkeep {
namespace {

// The pieces of one tensor that have been found so far.
struct Finding {
  int stage;
  int rank;
  std::vector<Box> boxes = {};
  std::vector<int> copies = {};  // By box.
};

TensorSpec WholeOf(TensorSpec tensor) {
  if (!tensor.portion) return tensor;
  tensor.shape = tensor.portion->whole;
  tensor.strides.clear();
  tensor.portion.reset();
  return tensor;
}

void Enter(const TensorSpec& tensor, Finding& finding, Catalog::Entry& entry) {
  if (tensor.portion && tensor.elements() == 0) return;
  const Box box =
      tensor.portion ? Box{tensor.portion->origin, tensor.shape} : Box::Of(tensor.shape);
  entry.piece = static_cast<int>(std::ranges::find(finding.boxes, box) - finding.boxes.begin());
  entry.first = entry.piece == std::ssize(finding.boxes);
  if (entry.first) finding.boxes.push_back(box);
  finding.copies.resize(finding.boxes.size());
  ++finding.copies[entry.piece];
}

void AddPrefixesIfNeeded(const std::vector<Finding>& findings, Catalog& catalog) {
  std::set<std::string> names;
  for (const TensorSpec& tensor : catalog.tensors) names.insert(tensor.name);
  catalog.prefixed = names.size() < catalog.tensors.size();
  for (size_t i = 0; i < findings.size() && catalog.prefixed; ++i) {
    const std::string prefix = PrefixOfStage(findings[i].stage);
    catalog.tensors[i].name.insert(0, prefix);
    for (std::string& alias : catalog.tensors[i].aliases) alias.insert(0, prefix);
  }
}

}  // namespace

absl::StatusOr<Catalog> Catalog::Make(std::span<const Part> parts) {
  Catalog catalog;
  std::vector<Finding> findings;
  std::map<std::pair<int, std::string>, int> known;
  for (const Part& part : parts) {
    std::vector<Entry>& entries = catalog.entries.emplace_back();
    for (const TensorSpec& tensor : part.tensors) {
      Entry& entry = entries.emplace_back();
      if (tensor.dtype == DType::kByte) continue;
      entry.tensor = known.try_emplace({part.stage, tensor.name}, findings.size()).first->second;
      const TensorSpec whole = WholeOf(tensor);
      if (entry.tensor == std::ssize(findings)) {
        catalog.tensors.push_back(whole);
        findings.push_back({part.stage, part.rank});
      } else if (const auto other = StoredDifference(whole, catalog.tensors[entry.tensor])) {
        return Invalid("rank ", part.rank, " disagrees with rank ", findings[entry.tensor].rank,
                       " on \"", tensor.name, "\": ", other->first, " against ", other->second,
                       ". Build the same model on all ranks of a mesh.");
      }
      Enter(tensor, findings[entry.tensor], entry);
    }
  }
  for (size_t i = 0; i < findings.size(); ++i) {
    const std::vector<Box>& boxes = findings[i].boxes;
    if (!Tile(boxes, catalog.tensors[i].shape)) {
      return Invalid("the ranks' pieces of \"", catalog.tensors[i].name,
                     "\" overlap or leave gaps. Give it the same mesh and placements on every "
                     "rank, and let the step_group have all ranks of that mesh.");
    }
    catalog.pieces.push_back(boxes.size() > 1 ? boxes : std::vector<Box>());
  }
  for (std::vector<Entry>& entries : catalog.entries) {
    for (Entry& entry : entries) {
      if (entry.piece < 0) continue;
      entry.copies = findings[entry.tensor].copies[entry.piece];
      if (catalog.pieces[entry.tensor].empty()) entry.piece = -1;
    }
  }
  AddPrefixesIfNeeded(findings, catalog);
  return catalog;
}

std::string PrefixOfStage(int stage) { return absl::StrCat("stage", stage, "."); }

}  // namespace shardkeep
