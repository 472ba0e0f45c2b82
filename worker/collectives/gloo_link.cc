#include "worker/collectives/gloo_link.h"

#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <array>
#include <stdexcept>

#include "absl/synchronization/mutex.h"
#include "common/clock.h"

namespace shardkeep {
namespace {

// Gloo's exceptions go no further than this.
template <typename Function>
absl::Status Catching(const Function& function) {
  try {
    return function();
  } catch (const std::exception& error) {
    return Unavailable(error.what());
  }
}

class Store final : public gloo::rendezvous::Store {
 public:
  Store(Rendezvous& rendezvous, std::string prefix)
      : rendezvous_(rendezvous), prefix_(std::move(prefix)) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    Require(rendezvous_.Put(prefix_ + key, std::string(data.begin(), data.end())));
  }
  std::vector<char> get(const std::string& key) override {
    const absl::StatusOr<std::string> value = rendezvous_.Get(prefix_ + key);
    Require(value.status());
    return {value->begin(), value->end()};
  }
  using gloo::rendezvous::Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  static void Require(const absl::Status& status) {
    if (!status.ok()) throw std::runtime_error(std::string(status.message()));
  }

  Rendezvous& rendezvous_;
  const std::string prefix_;
};

class GlooLink final : public Link {
 public:
  GlooLink(std::shared_ptr<gloo::Context> context, int peer, absl::Duration timeout)
      : context_(std::move(context)), peer_(peer), timeout_(timeout) {}

  // After an abort Gloo may still be filling the buffers, so the connection goes first.
  ~GlooLink() override {
    Catching([&] {
      context_->getPair(peer_)->close();
      return absl::OkStatus();
    }).IgnoreError();
  }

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

  const std::shared_ptr<gloo::Context> context_;
  const int peer_;
  const absl::Duration timeout_;
  Greeting greeting_;
  Greeting peer_greeting_;
  const std::byte* landing_ = nullptr;

  absl::Mutex mutex_;
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
  // Only the thread that swaps changes these, under the lock, so it may read them without.
  std::array<std::unique_ptr<gloo::transport::UnboundBuffer>, 4> buffers_;
};

}  // namespace

absl::Status ConnectGloo(const Topology& topology, const std::string& key, Links& links) {
  const int size = static_cast<int>(topology.members.size());
  const absl::Status status = Catching([&] {
    auto device = gloo::transport::tcp::CreateDevice(topology.host.c_str());
    auto context = std::make_shared<gloo::rendezvous::Context>(topology.self, size);
    context->setTimeout(absl::ToChronoMilliseconds(topology.connect_timeout));
    Store store(topology.rendezvous, key + "/");
    context->connectFullMesh(store, device);
    for (int member = 0; member < size; ++member) {
      if (member == topology.self || topology.members[member].shares_memory) continue;
      links[member] = std::make_unique<GlooLink>(context, member, topology.collective_timeout);
    }
    return absl::OkStatus();
  });
  return WithContext(absl::StrCat("rank ", topology.members[topology.self].rank,
                                  " cannot connect to its peers over Gloo; check that each "
                                  "worker's --host is an address that the others can reach"),
                     status);
}

}  // namespace shardkeep
