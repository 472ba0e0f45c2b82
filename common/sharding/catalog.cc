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

bool LookAlike(const Manifest& first, const Manifest& second) {
  return std::ranges::equal(first, second, [](const TensorSpec& a, const TensorSpec& b) {
    return a.name == b.name && !a.portion && !b.portion && !StoredDifference(a, b);
  });
}

void FindLookalikes(std::span<const Catalog::Part> parts, Catalog& catalog) {
  std::map<int, int> sizes;  // The number of parts in each stage.
  for (const Catalog::Part& part : parts) {
    catalog.parts_per_stage = std::max(catalog.parts_per_stage, ++sizes[part.stage]);
  }
  std::vector<std::vector<size_t>> kinds;
  for (size_t part = 0; part < parts.size() && catalog.parts_per_stage > 1; ++part) {
    if (sizes[parts[part].stage] > 1) continue;
    const auto known = std::ranges::find_if(kinds, [&](const std::vector<size_t>& kind) {
      return LookAlike(parts[kind.front()].tensors, parts[part].tensors);
    });
    (known == kinds.end() ? kinds.emplace_back() : *known).push_back(part);
  }
  for (const std::vector<size_t>& kind : kinds) {
    if (kind.size() % catalog.parts_per_stage != 0) continue;
    for (size_t tensor = 0; tensor < parts[kind.front()].tensors.size(); ++tensor) {
      if (catalog.entries[kind.front()][tensor].tensor < 0) continue;
      std::vector<int>& alike = catalog.lookalikes.emplace_back();
      for (const size_t part : kind) alike.push_back(catalog.entries[part][tensor].tensor);
    }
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
  FindLookalikes(parts, catalog);
  return catalog;
}

std::string PrefixOfStage(int stage) { return absl::StrCat("stage", stage, "."); }

}  // namespace shardkeep
