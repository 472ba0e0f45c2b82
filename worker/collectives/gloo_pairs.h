// Runs Gloo's pairs on connections that were made without it.
//
// Left to itself, a pair listens on a port, takes the first caller for its peer, and throws on
// Gloo's own thread if that one resets the connection or sends nonsense, which ends the process.
// Gloo has no call that takes a socket. So each pair here listens where no caller can reach it, and
// connects to a placeholder on loopback. Its descriptor is then pointed at the real connection.
#pragma once

#include <fcntl.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/device.h>
#include <netinet/in.h>

#include <memory>
#include <thread>

#include "common/net/address.h"
#include "common/net/local_socket.h"

namespace shardkeep {

// Like Gloo itself, its methods may throw.
class GlooPairs {
 public:
  GlooPairs(int self, int size, absl::Duration timeout)
      : device_(std::make_shared<Device>(gloo::transport::tcp::CreateDeviceAttr(Unreachable()))),
        context_(device_->createContext(self, size)) {
    context_->setTimeout(absl::ToChronoMilliseconds(timeout));
    always_ready_.Raise();
    device_->registerDescriptor(always_ready_.descriptor(), EPOLLIN, &spinner_);
  }
  GlooPairs(const GlooPairs&) = delete;
  GlooPairs& operator=(const GlooPairs&) = delete;
  ~GlooPairs() { device_->unregisterDescriptor(always_ready_.descriptor(), &spinner_); }

  // It holds the pairs, and may outlive this object.
  const std::shared_ptr<gloo::transport::Context>& context() const { return context_; }

  // Makes the pair for `peer`, on a copy of the non-blocking `socket`.
  absl::Status Adopt(int peer, const FileDescriptor& socket) const {
    SK_ASSIGN_OR_RETURN(const ListeningPort placeholder, ListenAt({"127.0.0.1", 0}));
    using GlooAddress = gloo::transport::tcp::Address;
    gloo::transport::Pair& pair = *context_->createPair(peer);
    // The end with the higher address calls, and so that is the pair.
    pair.connect(GlooAddress::fromSockName(placeholder.sockets.front().get()).bytes());
    const sockaddr_storage own = GlooAddress(pair.address().bytes()).getSockaddr();
    const int port = ntohs(reinterpret_cast<const sockaddr_in&>(own).sin_port);
    SK_ASSIGN_OR_RETURN(const int fd, FindSocket(port, placeholder.address));
    auto& handler = dynamic_cast<gloo::transport::tcp::Handler&>(pair);
    device_->unregisterDescriptor(fd, &handler);
    absl::Status status =
        dup3(socket.get(), fd, O_CLOEXEC) < 0 ? SystemError("cannot use a link") : absl::OkStatus();
    device_->registerDescriptor(fd, EPOLLIN, &handler);
    return status;
  }

 private:
  using Device = gloo::transport::tcp::Device;

  // Each removal of a descriptor waits for a turn of Gloo's loop, which takes 10 ms when it is
  // idle. This keeps it turning while the pairs are made.
  struct Spinner final : gloo::transport::tcp::Handler {
    void handleEvents(int /*events*/) override { std::this_thread::yield(); }
  };

  // TCP can listen at loopback's broadcast address, but never connects to it. Where a sandbox has
  // no such address, only this host can reach a pair, and only for the moment before it calls.
  static const char* Unreachable() {
    constexpr const char* kBroadcast = "127.255.255.255";
    return ProbePort({kBroadcast, 0}).ok() ? kBroadcast : "127.0.0.2";
  }

  static absl::StatusOr<int> FindSocket(int local_port, const Address& remote) {
    for (int fd = 0, end = getdtablesize(); fd < end; ++fd) {
      if (RemoteAddressOf(fd).value_or(Address{}) == remote &&
          LocalAddressOf(fd).value_or(Address{}).port == local_port) {
        return fd;
      }
    }
    return absl::InternalError("cannot find Gloo's socket");
  }

  const std::shared_ptr<Device> device_;
  const std::shared_ptr<gloo::transport::Context> context_;
  const Interrupt always_ready_;
  Spinner spinner_;
};

}  // namespace shardkeep
