#pragma once

#include <map>
#include <memory>
#include <optional>

#include "worker/base/telemetry.h"
#include "worker/feed/publication.h"

namespace shardkeep {

// Serves one member's weights to subscribers. The model's thread offers each commit until the next
// one comes, and a subscriber's call copies the offer. So the members need not agree on anything: a
// subscriber asks again until it has pinned the same version at all of them. Thread-safe.
//
// It holds the latest publication, and those that are pinned. For each version that a subscriber
// has or is pulling, a bitmap marks the units that have changed in any publication since.
class Publisher {
 public:
  static constexpr size_t kMostReaders = 4096;
  static constexpr size_t kMostPublications = 4;
  static constexpr size_t kMostBases = 16;

  // A subscriber that is silent for `timeout` is forgotten.
  Publisher(Telemetry& telemetry, absl::Duration timeout)
      : telemetry_(telemetry), timeout_(timeout) {}
  ~Publisher();

  // These four are for the model's thread. If a source is `exposed`, the trainer can write its
  // weights, so a subscriber first waits a little for one that is not.
  void Offer(Publication::Source source, bool exposed);
  // Call one of these before the shard changes. The first finishes a copy that is under way.
  void Withdraw();
  void Abandon();
  bool has_readers() const;

  absl::StatusOr<v1::PinResponse> Pin(const v1::PinRequest& request);
  absl::StatusOr<v1::PullResponse> Pull(const v1::PullRequest& request);
  void Unpin(const v1::UnpinRequest& request);

 private:
  struct Reader {
    Deadline since{absl::ZeroDuration()};  // Its first call.
    Deadline heard{absl::ZeroDuration()};  // Its latest.
    std::optional<ShardVersion> pinned;
    std::optional<ShardVersion> base;  // It has all values of this version.
  };

  std::shared_ptr<Publication> CloseOffer();
  v1::PinResponse Hold(const Publication& publication, const v1::PinRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Publishes the offer. The lock is released meanwhile.
  absl::Status Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Drops subscribers that have stalled in mid-pull, if there is no room otherwise.
  bool MakeRoom() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Forgets silent subscribers, frees what nobody needs, and updates the metrics.
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Telemetry& telemetry_;
  const absl::Duration timeout_;
  mutable absl::Mutex mutex_;
  absl::CondVar changed_;
  std::optional<Publication::Source> offer_ ABSL_GUARDED_BY(mutex_);
  bool exposed_ ABSL_GUARDED_BY(mutex_) = false;
  ShardVersion present_ ABSL_GUARDED_BY(mutex_){};  // That of the offer, or the earliest to come.
  std::shared_ptr<Publication> copying_ ABSL_GUARDED_BY(mutex_);
  std::map<ShardVersion, std::shared_ptr<Publication>> publications_ ABSL_GUARDED_BY(mutex_);
  std::map<ShardVersion, std::shared_ptr<const Publication::Bitmap>> changes_
      ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Mapping> spare_ ABSL_GUARDED_BY(mutex_);  // Its pages need no faults.
  std::map<uint64_t, Reader> readers_ ABSL_GUARDED_BY(mutex_);
  // What it has added to the worker's gauges.
  int64_t counted_readers_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t counted_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace shardkeep
