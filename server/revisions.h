#pragma once

#include <cstdint>

#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

// Counts the changes to a job's record, and remembers the last one that waiting calls must see.
class Revisions {
 public:
  explicit Revisions(v1::Job& job) : job_(job), wake_revision_(job.revision()) {}

  // Counts a change, after which the job's waiting calls are retried.
  void Touch() {
    TouchQuietly();
    wake_revision_ = job_.revision();
  }
  // Counts a change that alters no heartbeat's answer, and ends no wait. Every member makes such
  // changes, so waking all members for each would cost the square of their number.
  void TouchQuietly() { job_.set_revision(job_.revision() + 1); }

  uint64_t wake_revision() const { return wake_revision_; }

 private:
  v1::Job& job_;
  uint64_t wake_revision_;
};

}  // namespace shardkeep
