// The list of optimizers. To add one, write its rule in a file beside this one, and name it in the
// variant and in MakeRule.
#pragma once

#include <variant>

#include "absl/status/statusor.h"
#include "common/optimizers/adagrad.h"
#include "common/optimizers/adam.h"
#include "common/optimizers/adamax.h"
#include "common/optimizers/rmsprop.h"
#include "common/optimizers/sgd.h"

namespace shardkeep {

// The arithmetic of one update of one tensor. Small and trivially copyable.
using Rule = std::variant<SgdRule, AdamRule, AdamaxRule, AdagradRule, RmspropRule>;

// The name of a group whose optimizer has run in the trainers, and so has no rule. The workers only
// adopt its results, unless the option below says that its gradients were not finite.
inline constexpr absl::string_view kInTrainers = "trainers";
inline constexpr const char* kOverflowOption = "overflow";

absl::StatusOr<Rule> MakeRule(const std::string& optimizer, Options options,
                              const History& history);

// Returns how many values the rule keeps for each weight. They start as zeros.
inline int MomentsOf(const Rule& rule) {
  return std::visit([](const auto& chosen) { return chosen.moments(); }, rule);
}

}  // namespace shardkeep
