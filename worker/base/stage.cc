#include "worker/base/stage.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "common/status.h"

namespace shardkeep {

absl::string_view NameOf(Stage stage) {
  constexpr PerStage<absl::string_view> kNames = {"reduce", "vote",      "update",     "broadcast",
                                                  "gather", "replicate", "checkpoint", "reshard"};
  return kNames[stage];
}

absl::StatusOr<Delays> ParseDelays(absl::string_view text) {
  Delays delays{};
  for (const absl::string_view entry : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    const auto* stage = std::find_if(kStages.begin(), kStages.end(),
                                     [&](Stage known) { return NameOf(known) == parts.first; });
    absl::Duration delay;
    if (stage == kStages.end() || !absl::ParseDuration(parts.second, &delay) ||
        delay < absl::ZeroDuration() || delay > absl::Minutes(1)) {
      return Invalid("\"", entry, "\" is not a delay. Write STAGE=DURATION, such as reduce=20ms, ",
                     "for a stage that the metrics have, and of at most a minute.");
    }
    delays[*stage] = delay;
  }
  return delays;
}

}  // namespace shardkeep
