// The C++ client. docs/cpp-client.md is its guide, and examples/linear_regression.cc uses it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/model.h"
#include "client/types.h"

namespace shardkeep {

// A trainer's attachment to its worker. A worker takes one at a time. Thread-safe.
class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Connect(const SessionOptions& options = {});
  ~Session();

  const std::string& job() const;
  // "cpu" or "cuda", and for the second its index among the GPUs that this process sees.
  const std::string& device() const;
  int device_index() const;
  // These two change when a kept model resumes on other members.
  int rank() const;
  int world_size() const;

  // Waits until all members of `group` (ranks, ascending; empty for the whole job) have opened the
  // same model. Each member's nth Open in a group meets the others' nth. On a GPU, `stream` is the
  // cudaStream_t on which this trainer uses the weights and makes the gradients.
  absl::StatusOr<std::unique_ptr<Model>> Open(const ModelSpec& spec, std::vector<int> group = {},
                                              void* stream = nullptr);

  // The same for a model that is spread over a mesh, a pipeline or several shard groups. Ranks that
  // average their gradients are a part, and have one spec. Open's rule holds for the step group.
  absl::StatusOr<std::unique_ptr<Model>> OpenPart(const ModelSpec& spec, Arrangement arrangement,
                                                  void* stream = nullptr);

  // Turns this rank's piece of a tensor into its piece under another distribution, and returns when
  // that is whole. Both are row-major, on the device, and apart. All ranks of both meshes make the
  // same calls in the same order, or all fail. On any other rank it only checks the arguments.
  absl::Status Reshard(const Resharding& resharding, const void* source, void* target,
                       void* stream = nullptr);

  // Feeds the throughput metrics with what this member has processed since its last call.
  absl::Status Record(int64_t samples, int64_t tokens, std::optional<double> loss = std::nullopt);
  // The figures behind the worker's /metrics, in the order of a step.
  absl::StatusOr<std::vector<StageStats>> Stats();

  // Returns every member's `value`, by rank. All make the same calls. One that is `in_step` ends
  // with a kept model's generation, and then returns no values. Others outlast a fault, and give a
  // restarted trainer the result that its predecessor had.
  absl::StatusOr<std::vector<std::string>> AllGather(std::string value, bool in_step = false);

  // Tells the group that this trainer has ended in good order. The destructor does the same.
  void Close();
  // Tells it that this trainer ends with an error. A kept model then waits for the next.
  void Abandon();

 private:
  struct State;
  explicit Session(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace shardkeep
