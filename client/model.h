#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/types.h"

namespace shardkeep {

class Connection;

// A model whose optimizer runs in the workers of a group, and whose weights lie in the arena:
// memory that this trainer shares with its worker. Session::Open makes one. Calls name a tensor by
// its index in the spec. Not thread-safe.
//
// Gradients behave as in one process that sees the whole batch: they are averaged over the group,
// add up over backward passes, and stay until they are dropped. Members may run different numbers
// of passes and use different tensors. They must do everything else alike, or Step refuses.
//
// When another member dies, freezes or leaves, calls that need it fail with ABORTED and name it. If
// Keep has been called, Resume then continues from the last commit.
class Model {
 public:
  // Leaves the group. The worker still finishes a step that has committed.
  ~Model();

  // Returns how many different specs the members have. See Session::OpenPart.
  int parts() const;
  // The size of this member's shard group, and its place there.
  int members() const;
  int member() const;

  // ---- Weights

  // Waits until the tensor's new weights have arrived, and returns its bytes. Only Resume can move
  // them. They may be read and written until the next Step, and writes must be the same on all
  // members. The call is refused for a sharded tensor.
  absl::StatusOr<std::span<std::byte>> Weights(int tensor);
  // Like Weights, but on a GPU the model's stream waits in place of the host. If the group fails
  // meanwhile, that stream reads garbage and the next Step fails, so never save from it.
  absl::StatusOr<std::span<std::byte>> WeightsOnStream(int tensor);
  // Like the above, for any other cudaStream_t of this trainer.
  absl::StatusOr<std::span<std::byte>> WeightsOnStream(int tensor, void* stream);
  // Whether all members have confirmed the last broadcast, so that Weights would not wait.
  bool WeightsAreWhole();
  // Weights arrive by bucket. Returns the tensor's first bucket, and the one after its last.
  absl::StatusOr<std::pair<int, int>> Buckets(int tensor) const;
  // Returns a handle that keeps the bytes of all tensors mapped, even after the model is destroyed.
  std::shared_ptr<const void> arena() const;
  // Call it once, after writing the initial weights. It gives all members the first member's.
  absl::Status Start();
  // Call it before Start if this model takes the place of `earlier`, or of several models.
  // It counts on from the most steps that any of them has.
  void Succeed(const Model& earlier);
  // Leaves a model that this trainer could not set up. The other members fail with `cause`.
  void Withdraw(const absl::Status& cause);
  // Waits until the new weights of all tensors have arrived.
  absl::Status Synchronize();

  // Gives all members the first member's values of the DType::kByte tensors. It waits until every
  // other member makes this call too, or reaches a backward pass, a norm or a step.
  absl::Status ShareBytes();

  // ---- Sharded weights, at level p_g_os. Pointers are into the device's memory.

  absl::StatusOr<bool> IsSharded(int tensor) const;
  // Copies the tensor to `target`, on the model's stream. It needs no other trainer. On a GPU, a
  // read for training may get garbage if the group fails meanwhile; the next Step then fails.
  absl::Status ReadWeights(int tensor, void* target, Purpose purpose = Purpose::kOther);
  // Like ReadWeights, but returns where the tensors lie, and copies nothing. The model's stream may
  // read them until the next call on the model. The result is empty unless one bucket holds all.
  absl::StatusOr<std::vector<const std::byte*>> LendWeights(std::span<const int> tensors,
                                                            Purpose purpose);
  // Before Start, all members call it together, and the first member's values are used. Later it
  // takes effect at the next Step, before the update, and each element gets the value that its
  // owner wrote.
  absl::Status WriteWeights(int tensor, const void* values);
  // Sets whether the buckets that are expected next are fetched ahead of their reads.
  void SetPrefetch(bool prefetch);

  // ---- The optimizer's state, in the host's memory and in the memory order of the weights

  // Reading needs no other trainer, and works after a failure as long as all workers are there.
  absl::StatusOr<std::vector<TensorHistory>> Histories();
  absl::Status ReadState(int tensor, int array, std::span<float> target);
  // These two take effect at the next Step, before the update. ResetState zeroes the moments. With
  // `on_all_members`, Step is refused unless every member has made such a call.
  absl::Status ResetState(int tensor, const TensorHistory& history, bool on_all_members = true);
  absl::Status WriteState(int tensor, int array, std::span<const float> values);
  // These two read and write all of a tensor of DType::kState, as the two above do an array.
  absl::Status ReadStateBytes(int tensor, std::span<std::byte> target);
  absl::Status WriteStateBytes(int tensor, std::span<const std::byte> values);
  // Copies the state of tensors from an earlier model. Each pair has the index there, and the one
  // here. All members call it, and it takes effect at the next commit.
  absl::Status TakeState(Model& earlier, std::span<const std::pair<int, int>> tensors);
  // Sets the float32 masters of half-precision weights from `values` in the device's memory. All
  // members call it together before Start, and the first member's values are used.
  absl::Status SetInitialMasters(int tensor, const float* values);

  // ---- Backward

  // Adds to a tensor's gradient, and starts reducing the buckets that this completes. A failure of
  // the group is not reported here, but by the next call that needs a result.
  absl::Status AddGradient(int tensor, Gradient gradient);
  // Ends the backward pass. Gradients that it has not added count as zero.
  absl::Status EndBackward();
  // While this is set, passes add up locally in a full-size buffer, and nothing is sent. A GPU has
  // that buffer only at level os; at the other levels it reduces every pass as usual.
  void SetNoSync(bool no_sync);
  // Says whether passes should expect a gradient for the tensor. Only speed depends on it.
  absl::Status SetTrainable(int tensor, bool trainable);
  void SetOverlap(Overlap overlap);

  // ---- The averaged gradients

  // After a backward pass, the first of these calls waits until every other member has made one of
  // them too, or has called Step.

  // Returns the tensors for which some member has a gradient.
  absl::StatusOr<std::vector<int>> TensorsWithGradients();
  // Returns the 2-norm of these tensors' gradients. A piece on a mesh stands for its whole tensor.
  absl::StatusOr<double> GradientNorm(std::span<const int> tensors);
  // Like GradientNorm, but includes the tensors that the members of other parts name, each counted
  // once. In a model of several parts, every call waits until all members make it or call Step.
  absl::StatusOr<double> JointGradientNorm(std::span<const int> tensors);
  // Whether some gradient of any part is not finite.
  absl::StatusOr<bool> HasOverflowed();
  // Scales the gradients so that their joint norm is at most `max_norm`. Returns the norm before.
  absl::StatusOr<double> ClipGradientNorm(std::span<const int> tensors, double max_norm);
  // The result means nothing unless the gradient's norm is finite. No gradient is gathered for it.
  absl::StatusOr<double> GradientStatistic(int tensor, Statistic statistic);
  // Gathers a whole gradient into the device's memory. One member may do so alone.
  absl::Status ReadGradient(int tensor, float* target);
  // Replaces a gradient. Step is refused unless all members have passed the same `checksum`.
  absl::Status WriteGradient(int tensor, const float* values, int64_t checksum);
  absl::Status ScaleGradients(std::span<const int> tensors, double factor);
  absl::Status ClampGradients(std::span<const int> tensors, double low, double high);
  absl::Status ZeroGradients(std::span<const int> tensors);
  // Like ZeroGradients, but a tensor without a gradient gets one. It brings zeroed gradients back
  // after Resume, and the members need not name the same tensors.
  absl::Status CreateZeroGradients(std::span<const int> tensors);
  // After this, Step leaves the tensors alone until some member has a gradient for them again.
  absl::Status DropGradients(std::span<const int> tensors);

  // ---- Taking back one member's gradients, as after a backward pass that has failed

  // Call this before dropping or zeroing gradients that this member has added to. It returns true
  // if the others keep theirs. Then add the negatives of the contributions in place of that call.
  absl::StatusOr<bool> ClearsAlone();
  // Copies what this member has added to a gradient into the device's memory. Returns false if its
  // buffers no longer hold all of that, or the gradients have been used since.
  absl::StatusOr<bool> ReadContribution(int tensor, float* target);
  // After this, these tensors have a gradient only if another member has one.
  absl::Status DisownGradients(std::span<const int> tensors);

  // ---- An optimizer that runs in the trainers. All members pass the same moves.

  // Brings each tensor whole to its trainer. It is refused unless all pass the same `groups`.
  absl::Status GatherToTrainers(std::span<const Move> moves,
                                std::span<const ParameterGroup> groups);
  // Returns new float32 weights, masters or state to the owners. The next commit must be a Step
  // that lists these tensors in a group whose optimizer is "trainers". A model that is not kept
  // cannot undo this call, so Flush before the first one of a step, which lets the members agree.
  absl::Status ScatterFromTrainers(std::span<const Move> moves);

  // ---- The optimizer

  void SetStepNotes(StepNotes notes);
  // Returns once the members have voted on the step, while the update and the broadcast continue in
  // the background. If the members disagree or an option is wrong, all get the same error, nothing
  // changes, and they may try again.
  absl::StatusOr<StepOutcome> Step(std::span<const ParameterGroup> groups);
  // Skipped steps count too.
  int64_t committed_steps() const;
  // Makes that number `steps` at the next commit, as when resuming from a framework's own files.
  void SetCommittedSteps(int64_t steps);

  // ---- Tracked state: a trainer's own bytes, such as its data position, that commit with a vote

  absl::Status Track(absl::string_view state);
  // BeginStep and FinishStep are Step in two halves, so that state which changes after the step can
  // commit with it. Between them only Track, ZeroGradients and DropGradients may be called, and the
  // last two take effect after the step. `early` says that the iteration is not over. The vote then
  // goes ahead without waiting for the other trainers, and a fault undoes the commit until all have
  // made one that is not early, such as a Flush.
  absl::Status BeginStep(std::span<const ParameterGroup> groups);
  absl::StatusOr<StepOutcome> FinishStep(bool early = false);
  // Commits writes and tracked state, but no step, and keeps the gradients. All members call it.
  absl::Status Flush(bool early = false);
  // Like Flush, for backward passes that are run again after Resume has dropped their gradients.
  // It ends the passes as the Step without groups did that first followed them.
  absl::Status RepeatStep();
  // Whether the last commit was early.
  bool owes_flush() const;
  // The number of backward passes in the last step. At level os it decides which gradients are
  // summed first, so track and restore it to resume bit for bit.
  int passes_in_last_step() const;
  void SetPassesInLastStep(int passes);

  // ---- Checkpoints. All members make these calls together, except AwaitSave.

  // Starts writing the last commit into a new folder in `directory`, and returns the save's id.
  absl::StatusOr<uint64_t> Save(const std::string& directory, const SaveOptions& options = {});
  // Waits until the checkpoint is complete and returns its path, after which the id is no longer
  // valid. Returns nothing if `timeout` passes first.
  absl::StatusOr<std::optional<std::string>> AwaitSave(
      uint64_t id, absl::Duration timeout = absl::InfiniteDuration());
  // Reads the newest intact checkpoint at `path`, or fails with NOT_FOUND. Nothing changes until
  // Load, which must be the next commit.
  absl::StatusOr<Resumption> ReadCheckpoint(const std::string& path);
  // Like ReadCheckpoint, where some tensors are renamed or transposed. Keys are the model's names.
  absl::StatusOr<Resumption> ReadForeignCheckpoint(const std::string& path,
                                                   const std::map<std::string, Origin>& origins);
  absl::Status Load();

  // ---- Surviving faults. docs/cpp-client.md shows a loop that does.

  // Flushes, and from then on keeps the last commit through faults. All members call it, and then
  // Resume. It is refused, with the reason, unless this is the trainers' only model and all ranks
  // share it.
  absl::Status Keep(const KeepOptions& options);
  // SetResumable says whether this trainer could resume after a restart, and all_resumable whether
  // all members had said so at the last step.
  void SetResumable(bool resumable);
  bool all_resumable() const;
  // Whether Open has found the model running, as for a trainer that is restarted or joins. Start
  // then does nothing, and Resume must follow.
  bool inherited() const;
  // Whether Keep has succeeded, or the model is inherited.
  bool kept() const;
  // Whether a call has failed in a way that Resume repairs. AwaitInterruption waits for that.
  bool interrupted() const;
  absl::Status AwaitInterruption();
  // Returns to the last commit, dropping the gradients and any writes since then. With
  // `keep_edits`, writes to the arena stay if they can. It needs no other trainer. The session's
  // rank and world size may change.
  absl::StatusOr<Resumption> Resume(bool keep_edits = false);

  // ---- Hiding faults, for a framework that cannot leave its user's iteration half way

  // Recover and Restore are Resume in two halves. Between them the weights can be read, and the
  // trainer still discards. Call Restore once the program has gone back to the last commit.
  absl::StatusOr<Resumption> Recover(bool keep_edits = false);
  void Restore();
  TrainerState trainer_state() const;
  // Says what to do about a call of this kind now. Ask again if the call is interrupted.
  Admission Admit(Access access) const;

 private:
  friend class Session;
  struct State;

  static absl::StatusOr<std::unique_ptr<Model>> Open(std::shared_ptr<Connection> connection,
                                                     ModelSpec spec, const Arrangement& arrangement,
                                                     void* stream);
  explicit Model(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace shardkeep
