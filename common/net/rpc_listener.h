// Accepts a gRPC server's connections for it. Include it from .cc files only.
#pragma once

#include <grpcpp/grpcpp.h>

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/net/listener.h"

namespace shardkeep {

// gRPC's own listener stops for good when the process once has no descriptor left, and lets idle
// connections take them all. Here a TCP connection is a stranger's until a call on it has been
// admitted, and strangers are cut off when they are too many. Thread-safe once it serves.
class RpcListener {
 public:
  RpcListener(grpc::ServerBuilder& builder, std::shared_ptr<grpc::ServerCredentials> credentials);

  // Call one of these once the builder's server has started, and Stop before it is shut down.
  void ServeTcp(std::vector<FileDescriptor> sockets);
  // Replaces any socket that is at `path`, and removes its own when it stops.
  absl::Status ServeUnixSocket(const std::string& path);
  void Stop();

  bool has_strangers() const;
  // Leaves the connection with this ServerContext::peer() open for as long as its caller likes.
  void Trust(absl::string_view peer);

 private:
  class TcpVisit;
  class UnixVisit;

  void HandOver(FileDescriptor connection);

  const std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::string path_;
  mutable absl::Mutex mutex_;
  // By remote port, since gRPC's spelling of a host varies. At worst, a stranger is left alone
  // because a member on another host calls from the same port.
  std::set<int> strangers_ ABSL_GUARDED_BY(mutex_);
  std::optional<Listener> listener_;
};

}  // namespace shardkeep
