#include "worker/state/claims.h"

#include <array>
#include <charconv>
#include <map>

namespace shardkeep {
namespace {

// Returns the shortest text that parses back to exactly this number.
std::string Exactly(double number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), number).ptr};
}

void AddClaim(v1::Ballot& ballot, std::string topic, std::string value, std::string remedy) {
  v1::Claim& claim = *ballot.add_claims();
  claim.set_topic(std::move(topic));
  claim.set_value(std::move(value));
  claim.set_remedy(std::move(remedy));
}

std::string Fingerprint(const Digest& digest) {
  return absl::StrCat("digest ", absl::Hex(digest.value(), absl::kZeroPad16));
}

}  // namespace

void ClaimGroups(const google::protobuf::RepeatedPtrField<v1::ParameterGroup>& groups,
                 v1::Ballot& ballot) {
  const auto claim = std::bind_front(AddClaim, std::ref(ballot));
  constexpr const char* kSameOptimizer = "Build the same optimizer on every rank.";
  claim("whether the optimizer steps", groups.empty() ? "no" : "yes",
        "Call optimizer.step() in the same iterations on every rank.");
  claim("the number of parameter groups", absl::StrCat(groups.size()), kSameOptimizer);
  for (int i = 0; i < groups.size(); ++i) {
    const v1::ParameterGroup& group = groups[i];
    const std::string of_group = absl::StrCat(" of parameter group ", i);
    Digest tensors;
    for (const int tensor : group.tensors()) tensors.Add(tensor);
    claim("the optimizer" + of_group, group.optimizer(), kSameOptimizer);
    claim("the tensors" + of_group, Fingerprint(tensors), kSameOptimizer);
    const std::map<std::string, double> options(group.options().begin(), group.options().end());
    for (const auto& [name, value] : options) {
      claim(absl::StrCat("\"", name, "\"", of_group), Exactly(value),
            "Use the same value and schedule on every rank.");
    }
  }
}

void ClaimWeights(std::span<const double> checksums, v1::Ballot& ballot) {
  Digest digest;
  for (const double checksum : checksums) digest.AddReal(checksum);
  AddClaim(ballot, "the weights", Fingerprint(digest), kSameWrites);
}

v1::Ballot ClaimsFor(const v1::Step& step, ShardStore& store, bool loaded_state) {
  constexpr std::array kKinds = {"a step", "a save", "a load"};
  v1::Ballot ballot = Claiming("what comes next",
                               step.continues() ? "more of the last step" : kKinds.at(step.kind()),
                               "Save, load, step and change the model alike on every rank.");
  ClaimGroups(step.groups(), ballot);
  const auto claim = std::bind_front(AddClaim, std::ref(ballot));
  if (step.has_steps()) {
    claim("the number of steps", absl::StrCat(step.steps()), "Resume alike on every rank.");
  }
  Digest edits;
  Digest histories;
  for (int tensor = 0; tensor < store.plan().tensors(); ++tensor) {
    const History& history = store.tensor(tensor).next().history;
    histories.Add(history.updates).Add(history.moments);
    edits.Add(static_cast<int64_t>(store.tensor(tensor).edits.value()));
  }
  claim("what was done to the gradients", Fingerprint(edits),
        "Clip, scale and edit them alike on every rank, and let every rank run backward. One rank "
        "alone can zero them only while its own are still in its buffers: at level \"os\", or "
        "early in backward. After a finished pass it must then go on to the step.");
  constexpr const char* kSameState = "Load or reset it alike on every rank.";
  claim("the optimizer's state", loaded_state ? "loaded" : "kept", kSameState);
  claim("the counts in the optimizer's state", Fingerprint(histories), kSameState);
  claim("what was written", step.other_writes().empty() ? "nothing" : step.other_writes(),
        kSameWrites);
  return ballot;
}

v1::Ballot Claiming(std::string topic, std::string value, std::string remedy) {
  v1::Ballot ballot;
  AddClaim(ballot, std::move(topic), std::move(value), std::move(remedy));
  return ballot;
}

}  // namespace shardkeep
