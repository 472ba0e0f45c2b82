#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/feed.h"
#include "common/base/clock.h"
#include "common/net/coordinator_client.h"

namespace shardkeep {

struct FoundModel {
  uint64_t id = 0;
  std::string prefix;  // Among joined models, the names of its tensors begin with this.
  std::vector<std::string> addresses;
};

// Asks the coordinator which workers hold the model that a subscriber has named. Not thread-safe.
class ModelFinder {
 public:
  // Waits for the job to exist.
  static absl::StatusOr<ModelFinder> Connect(const FeedOptions& options);

  const std::string& job() const { return job_; }
  const Credentials& credentials() const { return credentials_; }
  // Fails with ABORTED if it is worth asking again, and with OUT_OF_RANGE if the job has ended.
  absl::StatusOr<FoundModel> Find();

 private:
  absl::StatusOr<v1::FindModelsResponse> Ask() const;
  absl::StatusOr<FoundModel> Choose(const v1::FindModelsResponse& response);
  // A job that starts or recovers passes through odd states. So this returns ABORTED in place of
  // `failure`, until that has lasted for `length`.
  absl::Status Unless(absl::Duration length, const absl::Status& failure);

  std::string job_;
  std::string model_;
  Credentials credentials_;
  absl::Duration connect_timeout_;
  std::unique_ptr<CoordinatorClient> coordinator_;
  absl::Status lasting_;  // The latest failure, and since when it has been so.
  Deadline since_{absl::ZeroDuration()};
};

}  // namespace shardkeep
