#include "common/optimizers/rule.h"

#include <optional>

#include "common/status.h"

namespace shardkeep {

absl::StatusOr<Rule> MakeRule(const std::string& optimizer, Options options,
                              const History& history) {
  std::optional<Rule> rule;
  if (optimizer == "sgd") rule = SgdRule(options, history);
  if (optimizer == "adam") rule = AdamRule(options, history, AdamRule::Decay::kInGradient);
  if (optimizer == "adamw") rule = AdamRule(options, history, AdamRule::Decay::kDecoupled);
  if (optimizer == "adamax") rule = AdamaxRule(options, history);
  if (optimizer == "adagrad") rule = AdagradRule(options, history);
  if (optimizer == "rmsprop") rule = RmspropRule(options, history);
  if (!rule) {
    return Invalid("the optimizer \"", optimizer, "\" is not supported. Use sgd, adam, adamw, ",
                   "adamax, adagrad or rmsprop.");
  }
  SK_RETURN_IF_ERROR(options.Check());
  return *rule;
}

}  // namespace shardkeep
