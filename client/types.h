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

// How a trainer ends. Only a kept model makes a difference between them.
enum class Ending {
  kFinished,
  kCrashed,   // The job waits for another trainer in this one's place.
  kFailed,    // Another trainer would fail too, so the job saves its state and stops.
  kCutShort,  // Like kFinished, but the job saves its state once all its trainers have ended.
};

struct SessionOptions {
  // The worker's address, "unix:PATH". Empty takes $SHARDKEEP_WORKER, which `shardkeep run` sets.
  std::string worker;
  // How long to wait for a worker that is still starting.
  absl::Duration connect_timeout = absl::Seconds(30);
  // Polled ten times a second during any wait. If it returns true, the call fails with CANCELLED.
  std::function<bool()> interrupted;

  // Called on another thread when the worker lacks memory on the GPU, before it refuses anything.
  // It should free what this process has merely cached there.
  std::function<void()> release_memory;
  // ConnectEmbedded sets the rest: the channel to the worker in this process, its device, the table
  // through which it hands arenas over, and the function that stops it.
  std::shared_ptr<WorkerChannel> channel;
  std::shared_ptr<Device> device;
  std::shared_ptr<Handoff> handoff;
  std::function<absl::Status(Ending, const std::string& reason)> on_closed;
  bool unsupervised = false;  // Nothing would restart this process.
};

// A trainer's place in a mesh, for Session::OpenPart. Each list holds ranks in ascending order, and
// an empty list takes its default.
struct Arrangement {
  // The ranks that this trainer shards its tensors with. The default is the step group.
  std::vector<int> group = {};
  // This rank, and those at its place in other shard groups, which train the same tensors on other
  // data. By default there are no other shard groups.
  std::vector<int> dp_group = {};
  // All ranks that train some part of the model, and so share a norm, a vote and a checkpoint. The
  // default is the whole job.
  std::vector<int> step_group = {};
  // The ranks on which a name means the same tensor, as in tensor parallelism. Parts outside this
  // list count as other stages of a pipeline.
  std::vector<int> mesh_peers = {};
};

// A tensor and its distributions before and after Session::Reshard.
struct Resharding {
  std::vector<int64_t> shape;
  DType dtype = DType::kFloat32;  // Bytes cannot be summed.
  Distribution source;
  Distribution target;
  // Anything else that all ranks must agree on.
  std::string remark = {};
  // If it is not empty, this says why this rank cannot take part, and all ranks fail with it.
  std::string objection = {};
};

// Which work a member overlaps with its own. That changes the timing, and never the result.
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
  // Keeps `data` alive and unchanged until the client releases it, which may be in a later call.
  // Without an owner the client makes a copy. On a GPU an owner is required, and after its release
  // only later work on the model's stream may reuse the memory, as with PyTorch's allocator.
  std::shared_ptr<const void> owner = nullptr;
};

// Tensors that share an optimizer and its options. docs/cpp-client.md lists the options.
struct ParameterGroup {
  std::string optimizer;  // Such as "adamw".
  std::map<std::string, double> options;
  std::vector<int> tensors;
};

// One number that describes a gradient. The values are those of shardkeep.v1.Query.Statistic.
enum class Statistic { kSum, kMagnitudes, kNonzeros, kMax, kMin };

// Which of a tensor's values travel. The values are those of shardkeep.v1.Leg.Array.
enum class TensorArray {
  kWeights,   // In the tensor's own dtype.
  kMasters,   // The float32 copy of half-precision weights, or zeros before the first update.
  kGradient,  // The averaged gradient, in float32.
};

// A whole tensor that goes to, or comes from, the one trainer that updates it.
struct Move {
  int member;  // That trainer's place in the shard group.
  int tensor;
  TensorArray array;
  void* data;  // In that trainer's device memory. The other members pass null.
};

// What a trainer adds to its next commit.
struct StepNotes {
  // The update is another optimizer's part of the last step, and so does not count as a new one.
  bool continues = false;
  // The unsharded tensors that it has written. The commit is refused if they differ between
  // members.
  std::vector<int> written = {};
  // Describes its other writes. The commit is refused unless all members give the same text.
  std::string other_writes = {};
  // Other optimizers' parts of this step are expected, so subscribers must not get this commit.
  bool partial = false;
};

// Why weights are read. Reads for forward and backward are prefetched in the order of the previous
// step, and may wait briefly for the other members, so that all can fetch in one collective.
enum class Purpose { kForward, kBackward, kOther };

// What the optimizer has done to a tensor.
struct TensorHistory {
  std::string optimizer;  // Empty before the first update.
  int64_t updates = 0;
  int moments = 0;  // How many of its arrays hold values. docs/cpp-client.md lists them.
};

// The `array` that names the float32 masters of half-precision weights. The moments are 0 to 2.
inline constexpr int kMasterWeights = -1;

enum class StepOutcome {
  kCommitted,
  kSkipped,  // Some gradient was not finite, so no member changed anything.
};

// Where a trainer is in committing a step, or in recovering from a fault.
enum class TrainerState {
  kRunning,
  kDeferred,        // The vote on a step waits for the end of the iteration.
  kOvertaken,       // Another trainer has had that vote go ahead, and this one has yet to ask.
  kVoting,          // The trainer waits for the outcome of a vote.
  kCommittedEarly,  // The last commit came in mid-iteration, so all members owe a flush.
  kKeeping,         // The model moves into the generation that follows Keep, and loses nothing.
  kDiscarding,      // A fault has broken the iteration off, and the rest of it has no effect.
  kCatchingUp,      // The trainer is new to a running job, and has not reached the job's position.
  kRemoved,         // This member has left the job.
  kFailed,          // The model has failed for good.
};

// What a call does to a model, which decides what becomes of it during a fault.
enum class Access {
  kRead,     // It needs the values of the last commit.
  kChange,   // It adds to the current step, or asks about that step's gradients.
  kClear,    // It zeroes or drops gradients, which can wait until a deferred step has committed.
  kControl,  // It changes a setting, or drives commits and recovery itself. It is never held back.
};

// What a caller that hides faults from its program does about a call.
enum class Admission {
  kProceed,
  kCommitFirst,   // Finish the deferred step early, and ask again.
  kRecoverFirst,  // Wait for the workers to recover, and ask again.
  kIgnore,        // Skip the call, since its iteration will be repeated or is past.
};

// How Model::Keep protects a model from faults.
struct KeepOptions {
  // The number of twins for each shard, 0 or 1. The default is the worker's --replicas.
  std::optional<int> replicas;
  // Whether the loop can follow a change in the number of members.
  bool elastic = false;
  // Whether the trainers have connections of their own, and so must be restarted together.
  bool joint = false;
  // Whether trainers that start afresh load a checkpoint, so that the job can fall back to one.
  bool checkpoints = false;
  // If it is not empty, the workers save here when the job stops short of its end.
  std::string rescue_directory;
  // If it is not empty, it completes "To resume, ..." in the message about that save.
  std::string how_to_resume;
  // How many of the program's models make up this one. See Session::kept_models.
  int models = 1;
};

// How another framework's checkpoint stores one of the model's tensors.
struct Origin {
  std::string name;
  bool transposed = false;
};

// The point from which a trainer continues, after a fault or from a checkpoint.
struct Resumption {
  int64_t steps = 0;
  std::string tracked;
  bool exact = true;      // It is false only for a checkpoint that was saved in mid-iteration.
  bool borrowed = false;  // This member is new, so `tracked` is the first member's.

  // These are set after a fault.
  bool dismissed = false;   // This member has left the job, and nothing else is set.
  bool moved = false;       // The weights are at other addresses.
  int64_t saved_steps = 0;  // The steps in the last scheduled checkpoint that was completed.

  // These are set by ReadCheckpoint.
  std::string path;
  std::vector<std::string> passed_over;  // What is wrong with each newer checkpoint.
  // If the model was divided into other parts when it was saved, this has the tracked state of each
  // pipeline stage that may concern this member, and `tracked` is the first of them.
  std::vector<std::string> stages;
};

struct SaveOptions {
  int keep_last = 0;       // If not zero, all but the newest so many checkpoints are removed.
  bool scheduled = false;  // Whether it counts for Resumption::saved_steps.
};

// The totals of one stage of a step, as in /metrics.
struct StageStats {
  std::string name;
  double busy_seconds = 0;
  double exposed_seconds = 0;
  double peer_wait_seconds = 0;
  int64_t bytes = 0;
};

}  // namespace shardkeep
