// The plain values that the client takes and returns.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/sharding/manifest.h"
#include "common/sharding/mesh.h"

namespace shardkeep {

class Device;
class Handoff;
class WorkerChannel;

struct SessionOptions {
  // The worker's address, "unix:PATH". Empty takes $SHARDKEEP_WORKER, which `shardkeep run` sets.
  std::string worker;
  // How long to wait for a worker that is still starting.
  absl::Duration connect_timeout = absl::Seconds(30);
  // Asked ten times a second during any wait. If it returns true, the call fails with CANCELLED.
  std::function<bool()> interrupted;

  // Called on another thread when the worker lacks memory on the GPU, before it refuses anything.
  // It should free what this process has merely cached there.
  std::function<void()> release_memory;
  // For a worker in this process: the way to it, its device, how it hands arenas over, and what
  // stops it.
  std::shared_ptr<WorkerChannel> line;
  std::shared_ptr<Device> device;
  std::shared_ptr<Handoff> handoff;
  std::function<void()> on_closed;
  // If not empty, why no model of this trainer can outlive a fault.
  std::string obstacle;
};

// For Session::OpenPart. Each list has ranks, ascending, and an empty one means what its default
// says.
struct Arrangement {
  // Those that this trainer shards its tensors with. By default the step group.
  std::vector<int> group = {};
  // Those that have its place in other such groups, which train the same tensors on other data, and
  // itself. By default there are none.
  std::vector<int> dp_group = {};
  // All that train some part of the model, and so share a norm, a vote and a checkpoint. By default
  // the job.
  std::vector<int> step_group = {};
  // Those that mean the same tensor by a name, as in tensor parallelism. Other parts count as other
  // stages of a pipeline.
  std::vector<int> mesh_peers = {};
};

// For Session::Reshard.
struct Resharding {
  std::vector<int64_t> shape;
  DType dtype = DType::kFloat32;  // Bytes cannot be summed.
  Distribution source;
  Distribution target;
  // Anything else that all ranks must agree on.
  std::string remark = {};
  // If not empty, why this rank cannot take part. All then fail with that.
  std::string objection = {};
};

// A member's own choices about a model. They change when work is done, and never its result.
struct Overlap {
  // Whether backward goes on while a bucket is being reduced.
  bool reduce = true;
  // Whether Step returns before the new weights have arrived.
  bool broadcast = true;
};

// One tensor's gradient, in the memory order of its weights.
struct Gradient {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  // Keeps `data` alive and unchanged until the client lets go of it, which may be in a later call.
  // Without an owner the client makes a copy. On a GPU one is required, and once it is let go of,
  // only later work on the model's stream may reuse the memory, as PyTorch's allocator does.
  std::shared_ptr<const void> owner = nullptr;
};

// Tensors that share an optimizer and its options. docs/cpp-client.md lists the options.
struct ParameterGroup {
  std::string optimizer;  // Such as "adamw".
  std::map<std::string, double> options;
  std::vector<int> tensors;
};

// Why weights are read. The first two are training: such reads are prefetched as in the step
// before, and may wait a little for the other members to want the same.
enum class Purpose { kForward, kBackward, kOther };

// What the optimizer has done to a tensor.
struct TensorHistory {
  std::string optimizer;  // Empty before the first update.
  int64_t updates = 0;
  int moments = 0;  // How many of its arrays hold values. docs/cpp-client.md lists them.
};

// Names the float32 masters of half-precision weights, where 0 to 2 name the optimizer's moments.
inline constexpr int kMasterWeights = -1;

enum class StepOutcome {
  kCommitted,
  kSkipped,  // Some gradient was not finite, so no member changed anything.
};

// For Model::Keep.
struct KeepOptions {
  // 0 or 1. Without it the worker's --replicas counts.
  std::optional<int> replicas;
  // Whether the loop can follow a change in the number of members.
  bool elastic = false;
  // Whether the trainers have connections of their own, and so must be restarted together.
  bool joint = false;
  // Whether trainers that start afresh load a checkpoint, so that the job can fall back to one.
  bool checkpoints = false;
  // Where the workers save before they give a crash loop up. Empty for nowhere.
  std::string rescue_directory;
};

// How a checkpoint of another framework has one of the model's tensors.
struct Origin {
  std::string name;
  bool transposed = false;
};

// Where a trainer goes on from, after a fault or from a checkpoint.
struct Resumption {
  int64_t steps = 0;
  std::string tracked;
  bool exact = true;      // Every member's tracked state is that of the end of an iteration.
  bool borrowed = false;  // This one's is the first member's, as it is new.

  // After a fault.
  bool dismissed = false;   // This member has left the job, and nothing else is set.
  bool moved = false;       // The weights are at other addresses.
  int64_t saved_steps = 0;  // Of the last scheduled checkpoint that was seen through.

  // From a checkpoint.
  std::string path;
  std::vector<std::string> passed_over;  // What is wrong with each newer one.
  // If it was saved with the model in other parts: the tracked state of each of its pipeline stages
  // that may concern this member. `tracked` is the first.
  std::vector<std::string> stages;
};

struct SaveOptions {
  int keep_last = 0;       // If not zero, all but the newest so many checkpoints are removed.
  bool scheduled = false;  // Whether it counts for Resumption::saved_steps.
};

// The totals of one stage, as in /metrics.
struct StageStats {
  std::string name;
  double busy_seconds = 0;
  double exposed_seconds = 0;
  double peer_wait_seconds = 0;
  int64_t bytes = 0;
};

}  // namespace shardkeep
