#pragma once

#include <array>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace shardkeep {

// The kinds of work that are timed. This is a plain enum, since it indexes PerStage.
enum Stage { kReduce, kVote, kUpdate, kBroadcast, kGather, kReplicate, kCheckpoint, kReshard };

inline constexpr std::array kStages = {kReduce, kVote,      kUpdate,     kBroadcast,
                                       kGather, kReplicate, kCheckpoint, kReshard};

template <typename T>
using PerStage = std::array<T, kStages.size()>;

absl::string_view NameOf(Stage stage);

// Time added to each bucket or vote of a stage, to test how dashboards and alerts react.
using Delays = PerStage<absl::Duration>;

// Reads a list such as "reduce=20ms,vote=1s".
absl::StatusOr<Delays> ParseDelays(absl::string_view text);

}  // namespace shardkeep
