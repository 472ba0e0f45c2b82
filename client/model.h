#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/types.h"

namespace shardkeep {

class Connection;

// A model whose weights lie in the worker's arena, and whose optimizer runs in the group's workers.
// Session::Open makes one. Tensors are named by their index in the spec. Not thread-safe.
//
// Gradients behave as in one process that sees the whole batch: they are averaged over the group,
// add up over backward passes, and stay until they are dropped. Members may run different numbers
// of passes, and use different tensors; all else they must do alike, or Step refuses.
//
// When another member dies, freezes or leaves, calls that need it fail with ABORTED, naming it.
// After Keep the model then goes on with Resume.
class Model {
 public:
  static absl::StatusOr<std::unique_ptr<Model>> Open(std::shared_ptr<Connection> connection,
                                                     ModelSpec spec, const std::vector<int>& group,
                                                     void* stream);
  static absl::StatusOr<std::unique_ptr<Model>> OpenPart(std::shared_ptr<Connection> connection,
                                                         ModelSpec spec,
                                                         const Arrangement& arrangement,
                                                         void* stream);
  // Leaves the group. The worker still finishes a step that has committed.
  ~Model();

  // How many different specs its members have. See Session::OpenPart.
  int parts() const;

  // ---- Weights

  // Waits until the tensor is whole and returns its bytes, which only Resume can move.
  // They may be read and written until the next Step; writes must be the same on all members.
  // Refused for a tensor that is sharded.
  absl::StatusOr<std::span<std::byte>> Weights(int tensor);
  // The same, but on a GPU it is the model's stream that waits. If the group fails meanwhile, that
  // stream gets garbage and the next Step fails, so use it for training and not for saving.
  absl::StatusOr<std::span<std::byte>> WeightsOnStream(int tensor);
  // The same for any other cudaStream_t of this trainer.
  absl::StatusOr<std::span<std::byte>> WeightsOnStream(int tensor, void* stream);
  // Whether all members have confirmed the last broadcast, so that Weights would not wait.
  bool WeightsAreWhole();
  // The first bucket that holds the tensor, and the one after its last. Weights arrive by bucket.
  absl::StatusOr<std::pair<int, int>> Buckets(int tensor) const;
  // Keeps the bytes of all tensors mapped, also after the model is gone.
  std::shared_ptr<const void> arena() const;
  // Call once, after writing the initial weights. Gives all members those of the first.
  absl::Status Start();
  // Waits until all tensors are whole.
  absl::Status Synchronize();

  // Gives all members the first member's tensors of bytes. It waits until every other member makes
  // this call too, or gets to a backward pass, a norm or a step.
  absl::Status ShareBytes();

  // ---- Sharded weights, at level p_g_os. Pointers are into the device's memory.

  absl::StatusOr<bool> IsSharded(int tensor) const;
  // Copies the tensor to `target`, on the model's stream. It needs no other trainer. On a GPU, a
  // read for training may get garbage if the group fails meanwhile; the next Step then fails.
  absl::Status ReadWeights(int tensor, void* target, Purpose purpose = Purpose::kOther);
  // Before Start, all members call it together, and the first's values count. Later it takes effect
  // with the next Step, before the update, and each element gets what its owner wrote.
  absl::Status WriteWeights(int tensor, const void* values);
  // Whether reads are anticipated.
  void SetPrefetch(bool prefetch);

  // ---- The optimizer's state, in the host's memory and in the memory order of the weights

  // Reading needs no other trainer, and works after a failure as long as all workers are there.
  absl::StatusOr<std::vector<TensorHistory>> Histories();
  absl::Status ReadState(int tensor, int array, std::span<float> target);
  // These two take effect with the next Step, before the update. The first zeroes the moments. With
  // `on_all_members`, Step is refused unless every member has made such a call.
  absl::Status ResetState(int tensor, const TensorHistory& history, bool on_all_members = true);
  absl::Status WriteState(int tensor, int array, std::span<const float> values);
  // Before Start, on all members together: the unrounded values of half-precision weights, in the
  // device's memory. The first member's count.
  absl::Status SetInitialMasters(int tensor, const float* values);

  // ---- Backward

  // Adds to a tensor's gradient, and starts reducing the buckets that this completes. A failure of
  // the group is not reported here, but by the next call that needs a result.
  absl::Status AddGradient(int tensor, Gradient gradient);
  // Says that this pass has no more gradients; those that are missing count as zero.
  absl::Status EndBackward();
  // While set, passes add up locally, in a full-size buffer, and nothing is sent. A GPU has that
  // buffer only at level os; without it, passes are reduced as usual.
  void SetNoSync(bool no_sync);
  // Says whether passes should expect a gradient for the tensor. Only speed depends on it.
  absl::Status SetTrainable(int tensor, bool trainable);
  void SetOverlap(Overlap overlap);

  // ---- The averaged gradients

  // After a backward pass, the first of these calls waits until every other member has made one of
  // them too, or has called Step.

  // The tensors for which some member has a gradient.
  absl::StatusOr<std::vector<int>> TensorsWithGradients();
  // The 2-norm of these tensors' gradients together. For a piece, its whole tensor counts.
  absl::StatusOr<double> GradientNorm(std::span<const int> tensors);
  // The same, with the tensors that the members of other parts name, each counted once. In a model
  // of several parts every call waits until all members make it, or call Step.
  absl::StatusOr<double> JointGradientNorm(std::span<const int> tensors);
  // Whether some gradient of any part is not finite.
  absl::StatusOr<bool> HasOverflowed();
  // Scales the gradients so that their joint norm is at most `max_norm`. Returns the norm before.
  absl::StatusOr<double> ClipGradientNorm(std::span<const int> tensors, double max_norm);
  absl::Status ScaleGradients(std::span<const int> tensors, double factor);
  absl::Status ClampGradients(std::span<const int> tensors, double low, double high);
  absl::Status ZeroGradients(std::span<const int> tensors);
  // After this, Step leaves the tensors alone until some member has a gradient for them again.
  absl::Status DropGradients(std::span<const int> tensors);

  // ---- The optimizer

  // Votes on the step and returns; the update and the broadcast go on behind it. If the members
  // disagree or an option is wrong, all get the same error, nothing changes, and they may try
  // again.
  absl::StatusOr<StepOutcome> Step(std::span<const ParameterGroup> groups);
  // Skipped steps count too.
  int64_t committed_steps() const;

  // ---- Tracked state, which is this trainer's own. It commits with the next vote.

  absl::Status Track(absl::string_view state);
  // Step in two halves, between which only Track may be called, so that state which changes after
  // the step commits with it. `early` says that there is more of that to come. If any member says
  // so, all must Flush once they have tracked the rest. Before it waits for another trainer in
  // between, a trainer calls OfferStep, which lets such a vote take what it has tracked so far.
  absl::Status BeginStep(std::span<const ParameterGroup> groups);
  absl::Status OfferStep();
  absl::StatusOr<StepOutcome> FinishStep(bool early = false);
  // On all members: commits writes and tracked state. It is no step, and leaves the gradients.
  absl::Status Flush(bool early = false);
  // Whether the last commit was early.
  bool owes_flush() const;
  // At level os this decides which gradients are summed first. Track it to resume bit for bit.
  int passes_in_last_step() const;
  void SetPassesInLastStep(int passes);

  // ---- Checkpoints. All members make these calls together, but for AwaitSave.

  // Starts writing the last commit into a new folder in `directory`, and returns the save's id.
  absl::StatusOr<uint64_t> Save(const std::string& directory, const SaveOptions& options = {});
  // Returns the checkpoint's path once, when it is whole, or nothing if `patience` runs out first.
  absl::StatusOr<std::optional<std::string>> AwaitSave(
      uint64_t id, absl::Duration patience = absl::InfiniteDuration());
  // Reads the newest whole one at `path`, or fails with NOT_FOUND. Nothing changes until Load,
  // which must be the next commit.
  absl::StatusOr<Resumption> ReadCheckpoint(const std::string& path);
  // The same, of a checkpoint that has some tensors otherwise. The keys are the model's names.
  absl::StatusOr<Resumption> ReadForeignCheckpoint(const std::string& path,
                                                   const std::map<std::string, Origin>& origins);
  absl::Status Load();

  // ---- Outliving faults. docs/cpp-client.md has a loop that does.

  // On all members: flushes, and from then on keeps the last commit through faults. Resume must
  // follow. Refused, with the reason, unless this is the trainers' only model, and all ranks share
  // it.
  absl::Status Keep(const KeepOptions& options);
  // Whether all members had said, by the last step, that they could resume.
  void SetResumable(bool resumable);
  bool all_resumable() const;
  // Whether Open has found the model running, as for a trainer that is restarted or joins. Start
  // then does nothing, and Resume must follow.
  bool inherited() const;
  // Whether a call has failed in a way that Resume ends. The second waits until that is so.
  bool interrupted() const;
  absl::Status AwaitInterruption();
  // Returns to the last commit: drops the gradients, and writes since then. With `keep_edits` those
  // to the arena stay, if they can. It needs no other trainer. Session's rank and size may change.
  absl::StatusOr<Resumption> Resume(bool keep_edits = false);

 private:
  struct State;
  explicit Model(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace shardkeep
