#pragma once

#include <span>
#include <vector>

#include "common/plan.h"

namespace shardkeep {

// What the workers of a part sum, in one small all-reduce, whenever they must agree on what comes
// next. Each fills in its own part, and all read the same totals.
class Agenda {
 public:
  explicit Agenda(const Plan& plan)
      : tensors_(plan.tensors()), buckets_(plan.bucket_count()), entries_(plan.agenda_entries()) {}

  // How many members have gradients to reduce. If any has, a round follows, which the others join
  // with zeros, and the entries about tensors mean nothing.
  double& with_gradients() { return entries_[0]; }
  // How many members have reached the optimizer's step.
  double& at_step() { return entries_[1]; }
  // How many members want the first member's tensors of bytes. If any does, all get them.
  double& wanting_bytes() { return entries_[2]; }
  // How many of those at the step mean to commit, and how many of those to update.
  double& committing() { return entries_[3]; }
  double& updating() { return entries_[4]; }
  // How many trainers have let the vote go ahead, and how many of those in mid-iteration.
  double& concluded() { return entries_[5]; }
  double& early() { return entries_[6]; }
  // How many workers know that the members are to change.
  double& pausing() { return entries_[7]; }
  // How many trainers would resume after a restart.
  double& resumable() { return entries_[8]; }
  // How many members have tracked state for the step, should the vote have to be early.
  double& willing() { return entries_[9]; }
  // How many members want to meet the model's other parts, and how many of those for a joint norm.
  double& reaching() { return entries_[10]; }
  double& choosing() { return entries_[11]; }

  // The square of the norm of a tensor's summed gradient.
  double& squares(int tensor) { return entries_[kCounts + tensor]; }
  // How many members have had a gradient for it.
  double& users(int tensor) { return entries_[kCounts + tensors_ + tensor]; }

  // How many members may have gradients for a bucket in this round.
  double& senders(int bucket) { return entries_[kCounts + 2 * tensors_ + bucket]; }
  // Its place, from 1, in the order that a trainer saw backward complete the buckets in.
  double& place(int bucket) { return entries_[kCounts + 2 * tensors_ + buckets_ + bucket]; }

  std::span<double> counts() { return entries().first(kCounts); }
  std::span<double> entries() { return entries_; }

 private:
  static constexpr size_t kCounts = Plan::kAgendaCounts;

  size_t tensors_;
  size_t buckets_;
  std::vector<double> entries_;
};

}  // namespace shardkeep
