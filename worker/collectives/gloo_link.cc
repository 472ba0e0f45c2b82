#include "worker/collectives/gloo_link.h"

#include <gloo/transport/context.h>
#include <gloo/transport/unbound_buffer.h>

#include <array>

#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"
#include "common/net/handshake.h"
#include "worker/collectives/gloo_pairs.h"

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

// Each direction has a connection of its own, since a pair cannot send while it receives.
class GlooLink final : public Link {
 public:
  GlooLink(std::shared_ptr<Context> in, std::shared_ptr<Context> out, int peer,
           absl::Duration timeout)
      : in_(std::move(in)), out_(std::move(out)), peer_(peer), timeout_(timeout) {}

  // After an abort Gloo may still be filling the buffers, so the connection goes first. It is
  // destroyed and not closed: Pair::close resets it, and drops what the peer has yet to receive.
  ~GlooLink() override {
    in_->getPair(peer_) = nullptr;
    out_->getPair(peer_) = nullptr;
  }

  absl::Status Post(const Greeting& greeting, std::span<const std::byte> outgoing,
                    std::span<std::byte> landing) override {
    const absl::MutexLock lock(&mutex_);
    if (aborted_) return absl::CancelledError("aborted");
    greeting_ = greeting;
    landing_ = landing.data();
    return Catching([&] {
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
    Context& context = IsIncoming(part) ? *in_ : *out_;
    buffer = context.createUnboundBuffer(const_cast<std::byte*>(bytes.data()), bytes.size());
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

  const std::shared_ptr<Context> in_;
  const std::shared_ptr<Context> out_;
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

// Returns a connection to each of `peers`, by member. Of two members the higher one calls.
absl::StatusOr<std::map<int, FileDescriptor>> ConnectSockets(const Topology& topology,
                                                             const std::string& key,
                                                             const std::vector<int>& peers) {
  Handshakes handshakes(topology.token, topology.self, topology.interrupt);
  const std::set<int> callers(std::ranges::upper_bound(peers, topology.self), peers.end());
  SK_ASSIGN_OR_RETURN(const std::string own, handshakes.Invite(topology.host, callers));
  SK_RETURN_IF_ERROR(topology.rendezvous.Put(absl::StrCat(key, "/", topology.self), own));
  // Read from all members, so that the connect timeout starts only when the slowest has come.
  std::vector<std::string> invitations;
  for (size_t member = 0; member < topology.members.size() && !peers.empty(); ++member) {
    SK_ASSIGN_OR_RETURN(invitations.emplace_back(),
                        topology.rendezvous.Get(absl::StrCat(key, "/", member)));
  }
  const Deadline deadline(topology.connect_timeout);
  std::map<int, FileDescriptor> sockets;
  for (const int peer : peers) {
    if (callers.contains(peer)) continue;
    SK_ASSIGN_OR_RETURN(sockets[peer], handshakes.Call(invitations[peer], deadline));
  }
  SK_ASSIGN_OR_RETURN(auto accepted, handshakes.AwaitCallers(deadline));
  sockets.merge(accepted);
  return sockets;
}

absl::Status ConnectPeers(const Topology& topology, const std::string& key,
                          const std::vector<int>& peers, Links& links) {
  // The first connections carry bytes towards the higher member, and the second towards the lower.
  std::vector<std::shared_ptr<Context>> contexts;
  for (const std::string& own : {key, key + "/down"}) {
    SK_ASSIGN_OR_RETURN(const auto sockets, ConnectSockets(topology, own, peers));
    if (sockets.empty()) continue;
    const GlooPairs pairs(topology.self, static_cast<int>(topology.members.size()),
                          topology.connect_timeout);
    for (const auto& [peer, socket] : sockets) SK_RETURN_IF_ERROR(pairs.Adopt(peer, socket));
    contexts.push_back(pairs.context());
  }
  for (const int peer : peers) {
    const int in = peer < topology.self ? 0 : 1;
    links[peer] = std::make_unique<GlooLink>(contexts[in], contexts[1 - in], peer,
                                             topology.collective_timeout);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ConnectGloo(const Topology& topology, const std::string& key, Links& links) {
  const int size = static_cast<int>(topology.members.size());
  std::vector<int> peers;
  for (int member = 0; member < size; ++member) {
    if (member != topology.self && !topology.members[member].shares_memory) peers.push_back(member);
  }
  absl::Status status = Catching([&] { return ConnectPeers(topology, key, peers, links); });
  if (topology.interrupt.raised()) return status;  // Then the addresses are not to blame.
  return WithContext(absl::StrCat("rank ", topology.members[topology.self].rank,
                                  " cannot connect to its peers over Gloo; check that each "
                                  "worker's --host is an address that the others can reach"),
                     status);
}

}  // namespace shardkeep
