#include "common/net/coordinator_channel.h"

#include <thread>

#include "common/status.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kLookupInterval = absl::Seconds(1);
// Pings end a dead connection within this time. Heartbeats leave it sooner, through OnSilence.
constexpr absl::Duration kLongestSilence = absl::Seconds(7);

}  // namespace

CoordinatorChannel::CoordinatorChannel(Address address, Credentials credentials)
    : address_(std::move(address)),
      credentials_(std::move(credentials)),
      channel_(NewChannel()),
      next_lookup_(kLookupInterval) {}

absl::StatusOr<CoordinatorChannel::Channel> CoordinatorChannel::Await(absl::Duration timeout) {
  constexpr absl::Duration kReviewInterval = absl::Milliseconds(20);
  const Deadline deadline(timeout);
  while (true) {
    Channel channel = Review();
    const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return channel;
    if (deadline.passed()) return TimedOut("still connecting");
    // This waits after a failure too, since gRPC reconnects only while some thread waits in it.
    const bool changed =
        channel->WaitForStateChange(state, absl::ToChronoTime(absl::Now() + kReviewInterval));
    if (!changed && state == GRPC_CHANNEL_TRANSIENT_FAILURE) return Unavailable("cannot connect");
  }
}

void CoordinatorChannel::OnAnswer(const Channel& channel) {
  const absl::MutexLock lock(&mutex_);
  if (channel == channel_) silent_ = false;
}

void CoordinatorChannel::OnSilence(const Channel& channel) {
  const absl::MutexLock lock(&mutex_);
  if (channel != channel_) return;
  silent_ = true;
  next_lookup_ = Deadline(absl::ZeroDuration());
  LookUpIfDue();
}

CoordinatorChannel::Channel CoordinatorChannel::NewChannel() const {
  return NewTcpChannel(address_.ToString(), credentials_, Credentials::kCoordinatorName,
                       kLongestSilence);
}

CoordinatorChannel::Channel CoordinatorChannel::Review() {
  const absl::MutexLock lock(&mutex_);
  const bool connected = channel_->GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_READY;
  silent_ = silent_ && connected;
  if (connected && !silent_) {
    lookup_ = {};
    return channel_;
  }
  if (lookup_.valid() && lookup_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    const Hosts earlier = std::exchange(hosts_, lookup_.get());
    // A channel that is still connecting is not replaced lightly. If its server is only suspended,
    // gRPC completes the connection later, and never closes it.
    if (!hosts_.empty() && (silent_ || hosts_ != earlier)) {
      channel_ = NewChannel();
      silent_ = false;
    }
  }
  LookUpIfDue();
  return channel_;
}

void CoordinatorChannel::LookUpIfDue() {
  if (lookup_.valid() || !next_lookup_.passed()) return;
  next_lookup_ = Deadline(kLookupInterval);
  std::packaged_task<Hosts()> look_up([address = address_] {
    const std::vector<std::string> hosts =
        NumericHosts(address).value_or(std::vector<std::string>());
    return Hosts(hosts.begin(), hosts.end());
  });
  lookup_ = look_up.get_future();
  // A lookup cannot be cancelled, so nothing waits for its thread.
  std::thread(std::move(look_up)).detach();
}

}  // namespace shardkeep
