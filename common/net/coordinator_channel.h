// Keeps a gRPC channel to the coordinator, wherever it moves. Include it from .cc files only.
#pragma once

#include <future>
#include <memory>
#include <set>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"
#include "common/net/rpc.h"

namespace shardkeep {

// When the coordinator's host vanishes, nothing resets its connections, and gRPC may take minutes
// to look its name up again. So while the channel is down or silent, this looks the name up every
// second. It makes a new channel if the name has other addresses, or to leave a silent connection.
// A name server that is slow or down therefore costs no connection that still works. Pings end the
// calls that wait on a dead connection. Thread-safe.
class CoordinatorChannel {
 public:
  using Channel = std::shared_ptr<grpc::Channel>;

  CoordinatorChannel(Address address, Credentials credentials);

  // Returns a channel that is connected. It fails with UNAVAILABLE if connecting has failed for
  // now, and with DEADLINE_EXCEEDED if that is still under way.
  absl::StatusOr<Channel> Await(absl::Duration timeout);
  // These report how a call on such a channel has ended.
  void OnAnswer(const Channel& channel);
  void OnSilence(const Channel& channel);

 private:
  using Hosts = std::set<std::string>;  // Empty if a lookup has failed.

  Channel NewChannel() const;
  // Returns the channel, after replacing it if a lookup gives reason to.
  Channel Review();
  void LookUpIfDue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Address address_;
  const Credentials credentials_;
  absl::Mutex mutex_;
  Channel channel_ ABSL_GUARDED_BY(mutex_);
  bool silent_ ABSL_GUARDED_BY(mutex_) = false;  // Its last call got no answer.
  Hosts hosts_ ABSL_GUARDED_BY(mutex_);          // From the last lookup.
  std::future<Hosts> lookup_ ABSL_GUARDED_BY(mutex_);
  Deadline next_lookup_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
