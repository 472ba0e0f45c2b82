#include "common/net/rpc_listener.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <filesystem>

#include "absl/strings/numbers.h"
#include "common/net/address.h"

namespace shardkeep {

// gRPC gets a copy of the socket at once. The listener keeps the means to cut it off.
class RpcListener::TcpVisit final : public Visit {
 public:
  explicit TcpVisit(RpcListener& owner) : owner_(owner) {}
  ~TcpVisit() override {
    const absl::MutexLock lock(&owner_.mutex_);
    if (port_) owner_.strangers_.erase(*port_);
  }

  Next Advance(FileDescriptor& socket) override {
    if (!port_) return Begin(socket);
    const absl::MutexLock lock(&owner_.mutex_);
    return owner_.strangers_.contains(*port_) ? Next::kHangUp : Next::kDone;
  }

 private:
  Next Begin(const FileDescriptor& socket) {
    const absl::StatusOr<Address> remote = RemoteAddressOf(socket.get());
    FileDescriptor copy(fcntl(socket.get(), F_DUPFD_CLOEXEC, 0));
    if (!remote.ok() || !copy.valid()) return Next::kDone;
    port_ = remote->port;
    {
      const absl::MutexLock lock(&owner_.mutex_);
      owner_.strangers_.insert(*port_);
    }
    owner_.HandOver(std::move(copy));
    return Next::kHangUp;
  }

  RpcListener& owner_;
  std::optional<int> port_;
};

// Only the socket's owner can call, so there are no strangers.
class RpcListener::UnixVisit final : public Visit {
 public:
  explicit UnixVisit(RpcListener& owner) : owner_(owner) {}

  Next Advance(FileDescriptor& socket) override {
    owner_.HandOver(std::move(socket));
    return Next::kDone;
  }

 private:
  RpcListener& owner_;
};

RpcListener::RpcListener(grpc::ServerBuilder& builder,
                         std::shared_ptr<grpc::ServerCredentials> credentials)
    : acceptor_(builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
          std::move(credentials))) {}

void RpcListener::ServeTcp(std::vector<FileDescriptor> sockets) {
  listener_.emplace(std::move(sockets), Listener::Reserve::kKeep,
                    [this] { return std::make_unique<TcpVisit>(*this); });
}

absl::Status RpcListener::ServeUnixSocket(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const bool fits = path.copy(address.sun_path, sizeof address.sun_path - 1) == path.size();
  if (std::error_code ignored; fits && std::filesystem::is_socket(path, ignored)) {
    unlink(path.c_str());
  }
  std::vector<FileDescriptor> sockets;
  const int fd =
      sockets.emplace_back(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)).get();
  if (!fits || bind(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(fd, SOMAXCONN) != 0) {
    return Unavailable("cannot listen on ", path,
                       ". Choose a path of under 108 bytes in a directory that you can write to.");
  }
  path_ = path;
  listener_.emplace(std::move(sockets), Listener::Reserve::kUse,
                    [this] { return std::make_unique<UnixVisit>(*this); });
  return absl::OkStatus();
}

void RpcListener::Stop() {
  if (!path_.empty()) unlink(path_.c_str());
  listener_.reset();
}

bool RpcListener::has_strangers() const {
  const absl::MutexLock lock(&mutex_);
  return !strangers_.empty();
}

void RpcListener::Trust(absl::string_view peer) {
  int port = 0;
  if (!absl::SimpleAtoi(peer.substr(peer.rfind(':') + 1), &port)) return;
  const absl::MutexLock lock(&mutex_);
  strangers_.erase(port);
}

void RpcListener::HandOver(FileDescriptor connection) {
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
  parameters.fd = connection.Release();
  acceptor_->HandleNewConnection(&parameters);
}

}  // namespace shardkeep
