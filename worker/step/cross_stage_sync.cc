#include "worker/step/cross_stage_sync.h"

#include <algorithm>
#include <cmath>

#include "common/base/limits.h"
#include "common/base/logging.h"

namespace shardkeep {
namespace {

// The tolerance is far above rounding, even in half precision. Tiny gradients always agree.
bool Agree(double squares, double other_squares) {
  constexpr double kTolerance = 0.05;
  constexpr double kNoise = 1e-8;
  return !(std::abs(squares - other_squares) > kTolerance * other_squares + kNoise);
}

// Returns for each tensor how many tensors of the catalog are that same one. Lookalikes are copies
// if their gradients agree.
std::vector<int> CountCopies(const Catalog& catalog, std::span<const double> squares) {
  std::vector<int> copies(squares.size(), 1);
  for (const std::vector<int>& alike : catalog.lookalikes) {
    for (const int tensor : alike) {
      const auto agreeing = std::ranges::count_if(
          alike, [&](int other) { return Agree(squares[other], squares[tensor]); });
      if (agreeing >= catalog.parts_per_stage) copies[tensor] = catalog.parts_per_stage;
    }
  }
  return copies;
}

}  // namespace

absl::StatusOr<CrossStageSync::Findings> CrossStageSync::Sync(SyncHeader& totals,
                                                              std::span<const int> chosen) {
  const std::vector<Catalog::Entry>& entries = plane_.members().entries();
  const size_t tensors = plane_.members().catalog().tensors.size();
  // The sums hold the counts, each tensor's squared norm, and how many members have chosen it.
  const size_t first_square = Plan::kSyncCounts;
  const size_t first_choice = first_square + tensors;
  const double scale = std::pow(plane_.plan().trainers(), 2);
  std::vector<double> sums(first_choice + tensors);
  for (const int tensor : chosen) {
    if (entries[tensor].tensor >= 0) sums[first_choice + entries[tensor].tensor] = 1;
  }
  if (plane_.members().leads_part()) std::ranges::copy(totals.counts(), sums.begin());
  for (int tensor = 0; tensor < std::ssize(entries) && plane_.members().leads_part(); ++tensor) {
    const Catalog::Entry& entry = entries[tensor];
    if (entry.copies == 0) continue;
    sums[first_square + entry.tensor] = totals.squares(tensor) / scale / entry.copies;
  }

  v1::Ballot ballot;
  ballot.mutable_sums()->Add(sums.begin(), sums.end());
  SK_RETURN_IF_ERROR(exit_barrier_.Begin(/*of_all_parts=*/true));
  const int64_t start_ns = NowNs();
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, plane_.VoteAmongAll(std::move(ballot)));
  const int64_t end_ns = NowNs();
  timeline_.AddSpan(kVote, {start_ns, end_ns, end_ns - start_ns}, 0);
  SK_RETURN_IF_ERROR(exit_barrier_.Settle());
  SK_RETURN_IF_ERROR(
      CheckRange("the number of sums", decision.sums_size(), std::ssize(sums), std::ssize(sums)));
  sums.assign(decision.sums().begin(), decision.sums().end());

  std::copy_n(sums.begin(), first_square, totals.counts().begin());
  for (int tensor = 0; tensor < std::ssize(entries); ++tensor) {
    if (entries[tensor].tensor < 0) continue;
    const double whole = sums[first_square + entries[tensor].tensor] * scale;
    WarnIfDiverging(tensor, totals.squares(tensor), whole);
    totals.squares(tensor) = whole;
  }
  Findings findings;
  const std::vector<int> copies =
      CountCopies(plane_.members().catalog(), std::span(sums).subspan(first_square, tensors));
  for (size_t tensor = 0; tensor < tensors; ++tensor) {
    const double squares = sums[first_square + tensor];
    findings.overflow = findings.overflow || !std::isfinite(squares);
    if (sums[first_choice + tensor] != 0) findings.joint_norm += squares / copies[tensor];
  }
  findings.joint_norm = std::sqrt(findings.joint_norm);
  return findings;
}

void CrossStageSync::WarnIfDiverging(int tensor, double own_squares, double mean_squares) {
  const Catalog::Entry& entry = plane_.members().entries()[tensor];
  if (Agree(own_squares, mean_squares) || entry.copies < 2 || entry.piece >= 0 || !entry.first ||
      !plane_.members().leads_part() || std::exchange(has_warned_, true)) {
    return;
  }
  LogWarning("\"", spec_.tensors[tensor].name,
             "\" is replicated over a mesh, but its gradients differ there, so its copies drift "
             "apart. Give the ranks of a mesh the same initial weights, data and random seed.");
}

}  // namespace shardkeep
