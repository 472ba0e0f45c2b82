#pragma once

#include <span>
#include <vector>

#include "common/sharding/plan.h"

namespace shardkeep {

// Whenever the workers of a part must agree on what comes next, they hold a "sync round": each
// fills in this header, one small all-reduce sums the headers, and all read the same totals.
class SyncHeader {
 public:
  explicit SyncHeader(const Plan& plan)
      : tensors_(plan.tensors()), buckets_(plan.bucket_count()), entries_(plan.sync_entries()) {}

  // How many members have gradients to reduce. If any has, a round of reductions follows, which the
  // others join with zeros, and the entries about tensors mean nothing.
  double& with_gradients() { return entries_[0]; }
  // How many members have reached the optimizer's step.
  double& at_step() { return entries_[1]; }
  // How many members want the first member's byte tensors. If any does, all get them.
  double& wanting_bytes() { return entries_[2]; }
  // How many of those at the step want to commit, and how many of those to run the optimizer.
  double& committing() { return entries_[3]; }
  double& updating() { return entries_[4]; }
  // How many trainers have let the vote go ahead, and how many of those in mid-iteration.
  double& concluded() { return entries_[5]; }
  double& early() { return entries_[6]; }
  // How many workers know that the membership is about to change.
  double& pausing() { return entries_[7]; }
  // How many trainers would resume after a restart.
  double& resumable() { return entries_[8]; }
  // How many members want a CrossStageSync next, and how many of those for a joint norm.
  double& cross_stage() { return entries_[9]; }
  double& joint_norm() { return entries_[10]; }
  // How many members bring sums of several backward passes to the reductions.
  double& merged() { return entries_[11]; }
  // How many have clamped or written gradients since the last update.
  double& clamped() { return entries_[12]; }
  // How many members have a Query, are about to clamp or write gradients, or begin a Route.
  double& querying() { return entries_[13]; }
  double& rewriting() { return entries_[14]; }
  double& routing() { return entries_[15]; }
  // How many are about to clear gradients, and how many of those would retract only their own.
  double& clearing() { return entries_[16]; }
  double& retracting() { return entries_[17]; }
  // How many of those at the step know that they have written weights.
  double& writing() { return entries_[18]; }
  // Members scale gradients without waiting for each other. These sum how often each has since the
  // last step, and the squares of those counts. Unless the counts are equal, `squares` is a
  // mixture.
  double& scalings() { return entries_[19]; }
  double& squared_scalings() { return entries_[20]; }

  // The remaining counts are used only by GpuSequencer.
  double& gathering() { return entries_[21]; }
  // How many of those need the result confirmed by all members, want every bucket that is not
  // sharded, or want the next bucket on the GatherSchedule.
  double& checking() { return entries_[22]; }
  double& refreshing() { return entries_[23]; }
  double& on_schedule() { return entries_[24]; }
  // How many members only serve others' gathers, and how many of those have postponed reductions.
  double& standing_by() { return entries_[25]; }
  double& postponing() { return entries_[26]; }
  // At a step: how many members have left the GatherSchedule, have joined reductions without
  // gradients of their own, or have their trainer in another process.
  double& off_schedule() { return entries_[27]; }
  double& uneven() { return entries_[28]; }
  double& daemons() { return entries_[29]; }
  // How many members want a sharded bucket.
  double& wanting(int bucket) { return entries_[kCounts + bucket]; }

  // The square of the norm of a tensor's summed gradient.
  double& squares(int tensor) { return entries_[kCounts + buckets_ + tensor]; }
  // How many members have had a gradient for a tensor.
  double& users(int tensor) { return entries_[kCounts + buckets_ + tensors_ + tensor]; }

  // How many members may have gradients for a bucket in this round.
  double& senders(int bucket) { return entries_[kCounts + 2 * tensors_ + buckets_ + bucket]; }
  // A bucket's place, from 1, in the order in which a trainer's backward pass completed them.
  double& place(int bucket) { return entries_[kCounts + 2 * tensors_ + 2 * buckets_ + bucket]; }

  std::span<double> counts() { return entries().first(kCounts); }
  std::span<double> entries() { return entries_; }

 private:
  static constexpr size_t kCounts = Plan::kSyncCounts;

  size_t tensors_;
  size_t buckets_;
  std::vector<double> entries_;
};

}  // namespace shardkeep
