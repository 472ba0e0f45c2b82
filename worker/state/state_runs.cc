#include "worker/state/state_runs.h"

#include "common/base/limits.h"
#include "common/sharding/wire.h"

namespace shardkeep {

std::vector<v1::Range> Cut(v1::Range::Array array, int bucket, int64_t offset, int64_t count) {
  std::vector<v1::Range> ranges;
  for (int64_t done = 0; done < count; done += kMaxRangeElements) {
    v1::Range& range = ranges.emplace_back();
    range.set_array(array);
    range.set_bucket(bucket);
    range.set_offset(offset + done);
    range.set_count(std::min(kMaxRangeElements, count - done));
  }
  return ranges;
}

std::vector<StateRun> RunsOf(ShardStore& store, const std::function<int(int)>& moments) {
  std::vector<StateRun> runs;
  for (int bucket = 0; bucket < store.plan().bucket_count(); ++bucket) {
    const DType dtype = store.plan().buckets()[bucket].dtype;
    if (dtype == DType::kByte) continue;
    for (const ShardStore::OwnedPiece& piece : store.slice(bucket).pieces) {
      const int end = v1::Range::ARRAY_MOMENT_0 + std::min(moments(piece.tensor), kMaxMoments);
      for (int number = v1::Range::ARRAY_WEIGHTS; number < end; ++number) {
        const auto array = static_cast<v1::Range::Array>(number);
        if (array == v1::Range::ARRAY_MASTERS && !IsHalf(dtype)) continue;
        for (const v1::Range& range : Cut(array, bucket, piece.offset, piece.count)) {
          runs.push_back({range, piece.tensor, piece.tensor_offset + range.offset() - piece.offset,
                          DTypeOf(array, dtype)});
        }
      }
    }
  }
  return runs;
}

}  // namespace shardkeep
