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

// A trainer's connection to its worker. A worker serves one session at a time. Thread-safe.
class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Connect(const SessionOptions& options = {});
  ~Session();

  const std::string& job() const;
  // Its HOST:PORT, which a subscriber needs.
  const std::string& coordinator() const;
  // The device is "cpu" or "cuda". A GPU's index is its place among those that this process sees.
  const std::string& device() const;
  int device_index() const;
  // These two change when a kept model resumes on other members.
  int rank() const;
  int world_size() const;

  // Waits until all members of `group` (ranks, ascending; empty for the whole job) have opened the
  // same model. Each member's nth Open in a group is matched with the others' nth. On a GPU,
  // `stream` is the cudaStream_t on which this trainer uses the weights and computes the gradients.
  absl::StatusOr<std::unique_ptr<Model>> Open(const ModelSpec& spec, std::vector<int> group = {},
                                              void* stream = nullptr);

  // Like Open, for a model that is spread over a mesh, a pipeline or several shard groups. The
  // ranks that average their gradients form a part, and have one spec. Calls are matched within the
  // step group.
  absl::StatusOr<std::unique_ptr<Model>> OpenPart(const ModelSpec& spec, Arrangement arrangement,
                                                  void* stream = nullptr);

  // Turns this rank's piece of a tensor into its piece under another distribution, and returns when
  // that is complete. Both pieces are row-major and on the device, and must not overlap. All ranks
  // of both meshes make the same calls in the same order, or all fail. On any other rank the call
  // only checks its arguments.
  absl::Status Reshard(const Resharding& resharding, const void* source, void* target,
                       void* stream = nullptr);

  // Feeds the throughput metrics with what this member has processed since its last call.
  absl::Status Record(int64_t samples, int64_t tokens, std::optional<double> loss = std::nullopt);
  // Returns the figures behind the worker's /metrics, in the order of a step's stages.
  absl::StatusOr<std::vector<StageStats>> Stats();

  // Returns every member's `value`, by rank. All members make the same calls. If a fault interrupts
  // a kept model, a call with `in_step` returns no values. Other calls outlast the fault, and give
  // a restarted trainer the result that its predecessor got.
  absl::StatusOr<std::vector<std::string>> AllGather(std::string value, bool in_step = false);
  // The number of AllGather calls without `in_step` so far, by which the next one is matched. A
  // restarted trainer that skips some of its predecessor's calls sets it to the number after them.
  uint64_t all_gather_count() const;
  void SetAllGatherCount(uint64_t count);

  // Tells the group that this trainer has ended normally. The destructor does the same.
  void Close();
  // Tells the group that this trainer has failed. A kept model then waits for its replacement.
  void Abandon();
  // The general form of those two. `reason` completes "rank 1's trainer ...". An embedded worker
  // stays until its shards are safe, and the call fails if they could not be saved.
  absl::Status End(Ending ending, const std::string& reason);
  // Keeps the models open until the session ends, even if they are destroyed. That is for a process
  // that learns only after destroying them whether it has succeeded.
  void HoldModels();
  // Whether the worker is in this process.
  bool embedded() const;
  // Returns KeepOptions::models if the job kept a model when this session began, and otherwise 0. A
  // restarted trainer learns from it how many models it must join before it opens that one.
  int kept_models() const;

 private:
  struct State;
  explicit Session(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace shardkeep
