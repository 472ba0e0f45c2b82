// Reads a running job's weights from any process. docs/subscribers.md is the guide.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace shardkeep {

struct Credentials;

struct FeedOptions {
  std::string coordinator = {};  // HOST:PORT. By default $SHARDKEEP_COORDINATOR.
  std::string job = {};          // By default $SHARDKEEP_JOB, or else the only running one.
  std::string model = {};        // It is needed if the job has several.
  // By default the credential comes from the variables that docs/security.md lists.
  std::string token_file = {};
  absl::Duration timeout = absl::Minutes(30);  // How long a pull may wait for the job.
  // Polled while waiting. Returning true ends the wait with CANCELLED.
  std::function<bool()> interrupted = nullptr;
  std::shared_ptr<const Credentials> credentials = nullptr;  // For Shardkeep's own programs.
};

struct FeedTensor {
  std::vector<std::string> names;  // A tied tensor has several.
  std::string dtype;               // The name that safetensors has for it, such as "BF16".
  std::vector<int64_t> shape;
  int64_t bytes = 0;
  bool buffer = false;
};

struct TensorUpdate {
  int tensor = 0;  // Its index in Feed::tensors().
  // The row-major index of each element in `values`. Unset if that has all, in row-major order.
  std::optional<std::vector<int64_t>> indices;
  std::string values;
};

// Calls fail with OUT_OF_RANGE once the job has ended. Not thread-safe.
class Feed {
 public:
  using Weights = std::map<std::string, std::string>;  // Row-major values, by name.
  enum class Wanted {
    kAll,
    kChanges,  // What may differ from the commit that was last kept.
  };

  // Waits up to $SHARDKEEP_CONNECT_TIMEOUT seconds, 30 by default, for the job to exist.
  static absl::StatusOr<std::unique_ptr<Feed>> Subscribe(const FeedOptions& options = {});
  ~Feed();

  // Brings `weights` to the latest commit that has at least `min_steps`, and returns its steps.
  // Pass an empty map, or the one that the last call has left. A failure leaves it unchanged.
  absl::StatusOr<int64_t> Pull(Weights& weights, int64_t min_steps = 0);

  // The next four calls do the same in bounded memory. Pin chooses the commit, and returns its
  // steps.
  absl::StatusOr<int64_t> Pin(int64_t min_steps = 0);
  const std::vector<FeedTensor>& tensors() const;
  // Returns updates for tensor `first`, and for those after it that fit in `most_bytes`. It fails
  // with ABORTED if a fault has taken the commit away. The caller may then pin another.
  absl::StatusOr<std::vector<TensorUpdate>> Read(int first, Wanted wanted,
                                                 int64_t most_bytes = 64 << 20);
  // If the caller `keeps` all values of this commit, it may later ask for the changes to them.
  void Unpin(bool keeps);

  // Whether tensors() includes the model's buffers, which only a kept model commits.
  bool has_buffers() const;
  // The size of all answers from workers so far.
  int64_t bytes_received() const;

 private:
  struct State;
  explicit Feed(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace shardkeep
