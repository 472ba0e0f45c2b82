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

v1::Ballot ClaimsFor(const v1::Step& step, ShardStore& store, bool loaded_state) {
  constexpr std::array kKinds = {"a step", "a save", "a load"};
  v1::Ballot ballot = Claiming("what comes next", kKinds.at(step.kind()),
                               "Save, load and step alike on every rank.");
  const auto claim = std::bind_front(AddClaim, std::ref(ballot));
  constexpr const char* kSameOptimizer = "Build the same optimizer on every rank.";
  claim("whether the optimizer steps", step.groups().empty() ? "no" : "yes",
        "Call optimizer.step() in the same iterations on every rank.");
  claim("the number of parameter groups", absl::StrCat(step.groups_size()), kSameOptimizer);
  for (int i = 0; i < step.groups_size(); ++i) {
    const v1::ParameterGroup& group = step.groups(i);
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
  Digest edits;
  Digest histories;
  for (int tensor = 0; tensor < store.plan().tensors(); ++tensor) {
    const History& history = store.tensor(tensor).next().history;
    histories.Add(history.updates).Add(history.moments);
    edits.Add(static_cast<int64_t>(store.tensor(tensor).edits.value()));
  }
  claim("what was done to the gradients", Fingerprint(edits),
        "Clip, scale and zero them alike on every rank, and let every rank run backward.");
  constexpr const char* kSameState = "Load or reset it alike on every rank.";
  claim("the optimizer's state", loaded_state ? "loaded" : "kept", kSameState);
  claim("the counts in the optimizer's state", Fingerprint(histories), kSameState);
  return ballot;
}

v1::Ballot Claiming(std::string topic, std::string value, std::string remedy) {
  v1::Ballot ballot;
  AddClaim(ballot, std::move(topic), std::move(value), std::move(remedy));
  return ballot;
}

}  // namespace shardkeep
