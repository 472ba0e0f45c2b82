#pragma once

#include <cstdint>

#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

// Counts the changes to a job's record, and remembers the last that anyone may be waiting for.
class Revisions {
 public:
  explicit Revisions(v1::Job& job) : job_(job), latest_news_(job.revision()) {}

  void Touch() {
    TouchQuietly();
    latest_news_ = job_.revision();
  }
  // For a change that alters no heartbeat's answer, and ends no wait. Every member makes such
  // changes, so waking all members for each would cost the square of their number.
  void TouchQuietly() { job_.set_revision(job_.revision() + 1); }

  uint64_t latest_news() const { return latest_news_; }

 private:
  v1::Job& job_;
  uint64_t latest_news_;
};

}  // namespace shardkeep
