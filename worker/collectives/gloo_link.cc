#include "worker/collectives/gloo_link.h"

#include <gloo/transport/context.h>
#include <gloo/transport/pair.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <array>
#include <atomic>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"

namespace shardkeep {
namespace {

// Turns Gloo's exceptions into a status.
template <typename Function>
absl::Status Catching(const Function& function) {
  try {
    return function();
  } catch (const std::exception& error) {
    return Unavailable(error.what());
  }
}

using Context = gloo::transport::Context;

class GlooLink final : public Link {
 public:
  GlooLink(std::shared_ptr<Context> context, int peer, absl::Duration timeout)
      : context_(std::move(context)), peer_(peer), timeout_(timeout) {}

  // After an abort Gloo may still be filling the buffers, so the connection goes first. It is
  // destroyed and not closed: Pair::close resets it, and if the peer has yet to accept it, Gloo
  // then throws on a thread of its own, which ends the peer's process.
  ~GlooLink() override { context_->getPair(peer_) = nullptr; }

  absl::Status Post(const Greeting& greeting, std::span<const std::byte> outgoing,
                    std::span<std::byte> landing) override {
    const absl::MutexLock lock(&mutex_);
    if (aborted_) return absl::CancelledError("aborted");
    greeting_ = greeting;
    landing_ = landing.data();
    return Catching([&] {
      // Receives come first: the notice that one is ready must not queue behind outgoing data.
      Begin(kGreetingIn, BytesOf(peer_greeting_));
      Begin(kDataIn, landing);
      Begin(kGreetingOut, BytesOf(greeting_));
      Begin(kDataOut, outgoing);
      return absl::OkStatus();
    });
  }

  absl::StatusOr<Greeting> AwaitPeer() override {
    SK_RETURN_IF_ERROR(Finish(kGreetingIn));
    return peer_greeting_;
  }

  absl::StatusOr<const std::byte*> Receive() override {
    SK_RETURN_IF_ERROR(Finish(kDataIn));
    return landing_;
  }

  absl::Status Release() override { return absl::OkStatus(); }

  absl::Status Drain() override {
    SK_RETURN_IF_ERROR(Finish(kGreetingOut));
    return Finish(kDataOut);
  }

  // Closing a connection does not wake a blocked call, but this does.
  void Abort() override {
    const absl::MutexLock lock(&mutex_);
    aborted_ = true;
    for (const auto& buffer : buffers_) {
      if (!buffer) continue;
      buffer->abortWaitRecv();
      buffer->abortWaitSend();
    }
  }

 private:
  enum Part { kGreetingIn, kDataIn, kGreetingOut, kDataOut };
  static bool IsIncoming(Part part) { return part == kGreetingIn || part == kDataIn; }

  void Begin(Part part, std::span<const std::byte> bytes) {
    auto& buffer = buffers_[part];
    buffer = nullptr;
    if (bytes.empty()) return;
    buffer = context_->createUnboundBuffer(const_cast<std::byte*>(bytes.data()), bytes.size());
    const uint64_t slot = part == kGreetingIn || part == kGreetingOut ? 0 : 1;
    IsIncoming(part) ? buffer->recv(peer_, slot) : buffer->send(peer_, slot);
  }

  absl::Status Finish(Part part) {
    const auto& buffer = buffers_[part];
    if (!buffer) return absl::OkStatus();
    const Deadline deadline(timeout_);
    const auto limit = absl::ToChronoMilliseconds(timeout_);
    absl::Status status = Catching([&] {
      const bool done = IsIncoming(part) ? buffer->waitRecv(limit) : buffer->waitSend(limit);
      return done ? absl::OkStatus() : absl::CancelledError("aborted");
    });
    if (status.ok() || !deadline.passed()) return status;
    return TimedOut("nothing came for ", absl::FormatDuration(timeout_));
  }

  const std::shared_ptr<Context> context_;
  const int peer_;
  const absl::Duration timeout_;
  Greeting greeting_;
  Greeting peer_greeting_;
  const std::byte* landing_ = nullptr;

  absl::Mutex mutex_;
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
  // Only the collective's thread changes these, under the lock, so it may read them without it.
  std::array<std::unique_ptr<gloo::transport::UnboundBuffer>, 4> buffers_;
};

// Publishes the address at which this member listens for each of `peers`, and returns theirs.
absl::StatusOr<std::vector<std::vector<char>>> SwapAddresses(const Topology& topology,
                                                             const std::string& key,
                                                             const std::vector<int>& peers,
                                                             Context& context) {
  const size_t members = topology.members.size();
  std::string own;  // It has an equal part for each member.
  for (const int peer : peers) {
    const std::vector<char> address = context.createPair(peer)->address().bytes();
    own.resize(members * address.size());
    std::ranges::copy(address, &own[peer * address.size()]);
  }
  SK_RETURN_IF_ERROR(topology.rendezvous.Put(absl::StrCat(key, "/", topology.self), own));
  // Read from all members, so that the connect timeout starts only when the slowest has come.
  std::vector<std::vector<char>> addresses;
  for (size_t member = 0; member < members && !peers.empty(); ++member) {
    SK_ASSIGN_OR_RETURN(const std::string all,
                        topology.rendezvous.Get(absl::StrCat(key, "/", member)));
    if (!topology.members[member].shares_memory && all.size() != own.size()) {
      return Invalid("rank ", topology.members[member].rank,
                     " runs another release of Shardkeep. Run one on all workers of a job.");
    }
    const std::string_view part =
        std::string_view(all).substr(all.size() / members * topology.self, all.size() / members);
    addresses.emplace_back(part.begin(), part.end());
  }
  return addresses;
}

absl::Status ConnectPairs(const Topology& topology, const std::string& key,
                          const std::vector<int>& peers, Context& context) {
  SK_ASSIGN_OR_RETURN(const auto addresses, SwapAddresses(topology, key, peers, context));
  // A peer may give up after publishing, and only Pair::close ends Gloo's wait for it before the
  // timeout. A connection that is still being made at the interrupt first gets 100 ms to complete,
  // since resetting it could end the peer's process; see ~GlooLink.
  const Interrupt done;
  std::atomic<gloo::transport::Pair*> awaited = nullptr;
  const std::jthread watch([&] {
    if (AwaitReadable(done.descriptor(), absl::InfiniteDuration(), topology.interrupt).ok()) return;
    while (!AwaitReadable(done.descriptor(), absl::Milliseconds(100), Interrupt()).ok()) {
      if (awaited == nullptr) continue;
      Catching([&] { return awaited.load()->close(), absl::OkStatus(); }).IgnoreError();
    }
  });
  const absl::Cleanup end_watch = [&] { done.Raise(); };
  for (const int peer : peers) {
    if (topology.interrupt.raised()) break;
    awaited = context.getPair(peer).get();
    awaited.load()->connect(addresses[peer]);
  }
  if (peers.empty() || !topology.interrupt.raised()) return absl::OkStatus();
  return absl::CancelledError("it was interrupted");
}

}  // namespace

absl::Status ConnectGloo(const Topology& topology, const std::string& key, Links& links) {
  const int size = static_cast<int>(topology.members.size());
  std::vector<int> peers;
  for (int member = 0; member < size; ++member) {
    if (member != topology.self && !topology.members[member].shares_memory) peers.push_back(member);
  }
  absl::Status status = Catching([&] {
    const std::shared_ptr<Context> context =
        gloo::transport::tcp::CreateDevice(topology.host.c_str())
            ->createContext(topology.self, size);
    context->setTimeout(absl::ToChronoMilliseconds(topology.connect_timeout));
    SK_RETURN_IF_ERROR(ConnectPairs(topology, key, peers, *context));
    for (const int peer : peers) {
      links[peer] = std::make_unique<GlooLink>(context, peer, topology.collective_timeout);
    }
    return absl::OkStatus();
  });
  if (topology.interrupt.raised()) return status;  // Then the addresses are not to blame.
  return WithContext(absl::StrCat("rank ", topology.members[topology.self].rank,
                                  " cannot connect to its peers over Gloo; check that each "
                                  "worker's --host is an address that the others can reach"),
                     status);
}

}  // namespace shardkeep
