#include "worker/step/queries.h"

#include <cmath>
#include <map>

#include "common/base/limits.h"

namespace shardkeep {
namespace {

using Statistic = v1::Query::Statistic;

// Folds what the owners store, without its scale. Returns one result for each tensor in each
// bucket, in the order of the buckets.
absl::StatusOr<std::vector<double>> FoldGradients(DataPlane& plane, FoldKind kind) {
  ShardStore& store = plane.store();
  const FoldTask model{.kind = kind};
  std::vector<FoldTask> tasks;
  std::vector<size_t> places;
  size_t count = 0;
  for (int bucket = 0; bucket < plane.plan().bucket_count(); ++bucket) {
    const Bucket& layout = plane.plan().buckets()[bucket];
    const ShardStore::Slice& slice = store.slice(bucket);
    for (const Piece& piece : slice.pieces) {
      if (!slice.gradient) break;
      tasks.push_back({slice.gradient->as<float>() + piece.offset, piece.count, nullptr, kind});
      places.push_back(count + (&layout.PieceOf(piece.tensor) - layout.pieces.data()));
    }
    count += layout.pieces.size();
  }
  std::vector<double> own(count, model.start());
  // Every shard group holds the same sums.
  if (plane.members().cell().shard_group() == 0) {
    const std::vector<double> results = plane.reducer().Fold(std::move(tasks));
    for (size_t i = 0; i < results.size(); ++i) own[places[i]] = results[i];
  }
  v1::Ballot ballot;
  (model.takes_max() ? ballot.mutable_maxima() : ballot.mutable_sums())
      ->Add(own.begin(), own.end());
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, plane.VoteInPart(std::move(ballot)));
  const auto& all = model.takes_max() ? decision.maxima() : decision.sums();
  SK_RETURN_IF_ERROR(
      CheckRange("the number of results", all.size(), std::ssize(own), std::ssize(own)));
  return std::vector(all.begin(), all.end());
}

// A negative scale turns the largest element into the smallest, so either needs both.
std::vector<FoldKind> KindsFor(Statistic statistic) {
  if (statistic == v1::Query::STATISTIC_SUM) return {FoldKind::kSum};
  if (statistic == v1::Query::STATISTIC_SQUARES) return {FoldKind::kSquares};
  if (statistic == v1::Query::STATISTIC_MAGNITUDES) return {FoldKind::kMagnitudes};
  if (statistic == v1::Query::STATISTIC_NONZEROS) return {FoldKind::kNonzeros};
  return {FoldKind::kMax, FoldKind::kMaxOfNegated};
}

using Folds = std::map<FoldKind, std::vector<double>>;

// Returns a piece's statistic, or for a minimum its negative, given the piece's place in `folds`.
double OfPiece(Statistic statistic, const Folds& folds, size_t place, double scale) {
  if (scale == 0) return 0;
  const double first = folds.at(KindsFor(statistic).front())[place];
  if (statistic == v1::Query::STATISTIC_SUM) return first * scale;
  if (statistic == v1::Query::STATISTIC_SQUARES) return first * scale * scale;
  if (statistic == v1::Query::STATISTIC_NONZEROS) return first;
  const bool flipped = statistic != v1::Query::STATISTIC_MAGNITUDES &&
                       (statistic == v1::Query::STATISTIC_MIN) != (scale < 0);
  return (flipped ? folds.at(FoldKind::kMaxOfNegated)[place] : first) * std::abs(scale);
}

v1::Statistics StatisticsOf(ShardStore& store, Statistic statistic, const Folds& folds) {
  const Plan& plan = store.plan();
  const FoldTask fold{.kind = KindsFor(statistic).front()};
  v1::Statistics statistics;
  auto& values = *statistics.mutable_values();
  values.Resize(plan.tensors(), fold.start());
  size_t place = 0;
  for (int bucket = 0; bucket < plan.bucket_count(); ++bucket) {
    for (const Piece& piece : plan.buckets()[bucket].pieces) {
      // The update, and a read, round the factor in the same way.
      const auto scale = static_cast<float>(store.scale(piece.tensor, bucket) / plan.trainers());
      values[piece.tensor] =
          fold.Combine(values[piece.tensor], OfPiece(statistic, folds, place++, scale));
    }
  }
  for (double& value : values) value = statistic == v1::Query::STATISTIC_MIN ? -value : value;
  return statistics;
}

}  // namespace

absl::Status CheckQuery(const Plan& plan, const v1::Query& query) {
  if (!query.has_piece()) {
    return CheckRange("a statistic", query.statistic(), 0, v1::Query::Statistic_MAX);
  }
  SK_RETURN_IF_ERROR(CheckIndex("a tensor in a query", query.piece().tensor(), plan.tensors()));
  const Placement& placement = plan.placement(query.piece().tensor());
  return CheckRange("the tensor's bucket", query.piece().bucket(), placement.first_bucket,
                    placement.end_bucket - 1);
}

absl::StatusOr<v1::WorkerMessage> AnswerQueries(DataPlane& plane, Router& router,
                                                const v1::Query* own) {
  const int members = plane.plan().members();
  const int first = plane.members().cell().shard_group() * members;
  v1::Ballot ballot;
  if (own != nullptr) {
    (*ballot.mutable_notes())[first + plane.store().member()] = own->SerializeAsString();
  }
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, plane.VoteInPart(std::move(ballot)));

  std::vector<v1::Leg> legs;
  Folds folds;
  bool gathers = false;
  for (const auto& [place, note] : decision.notes()) {
    v1::Query query;
    if (!query.ParseFromString(note)) return absl::InternalError("a query is garbled.");
    SK_RETURN_IF_ERROR(CheckQuery(plane.plan(), query));
    gathers = gathers || query.has_piece();
    if (!query.has_piece()) {
      for (const FoldKind kind : KindsFor(query.statistic())) folds[kind];
    } else if (place >= first && place < first + members) {
      std::ranges::move(LegsOf(plane.plan(), v1::Leg::ARRAY_GRADIENT, query.piece().tensor(),
                               query.piece().bucket(), place - first),
                        std::back_inserter(legs));
    }
  }
  for (auto& [kind, results] : folds) {
    SK_ASSIGN_OR_RETURN(results, FoldGradients(plane, kind));
  }
  if (gathers) {
    SK_RETURN_IF_ERROR(router.Gather(legs));
    SK_RETURN_IF_ERROR(plane.AwaitCollectives());
  }
  v1::WorkerMessage answer;
  answer.mutable_done();
  if (own != nullptr && !own->has_piece()) {
    *answer.mutable_statistics() = StatisticsOf(plane.store(), own->statistic(), folds);
  }
  return answer;
}

}  // namespace shardkeep
