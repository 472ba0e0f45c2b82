#include "worker/state/fence_wait.h"

#include "common/base/clock.h"

namespace shardkeep {

absl::Status AwaitFence(const WorkerOptions& options, const ShardStore& store, int fence,
                        const std::function<absl::Status()>& check) {
  const Fences* const fences = store.shared().fences.get();
  const Deadline deadline(options.timeout);
  for (Backoff backoff; fences != nullptr && !fences->Reached(fence); backoff.Pause()) {
    SK_RETURN_IF_ERROR(check());
    if (deadline.passed()) {
      return Aborted("rank ", options.rank, "'s trainer has not finished its ",
                     "work on the GPU within ", absl::FormatDuration(deadline.length()),
                     ". Look for a kernel or a collective of its own that hangs.");
    }
  }
  return options.backend.device->Poll();
}

}  // namespace shardkeep
