// The gRPC settings and conversions that all processes share. Include it from .cc files only.
#pragma once

#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/service_type.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/net/address.h"
#include "common/net/credentials.h"

namespace shardkeep {

class RpcListener;

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

// A server that ends a call with DEADLINE_EXCEEDED while it waits for others marks that answer, so
// that its client can tell it from silence.
void MarkStillWaiting(grpc::ServerContextBase& context);
bool IsStillWaiting(const grpc::ClientContext& context);

void SetTimeout(grpc::ClientContext& context, absl::Duration timeout);

// With a `lease`, calls on a channel fail within that time if the server freezes or vanishes.
// Under TLS the server must have a certificate with the DNS name `server`.
std::shared_ptr<grpc::Channel> NewTcpChannel(const std::string& address,
                                             const Credentials& credentials,
                                             const std::string& server,
                                             absl::Duration lease = absl::InfiniteDuration());
std::shared_ptr<grpc::Channel> NewUnixChannel(const std::string& target,
                                              absl::Duration lease = absl::InfiniteDuration());

// Every client calls ShowToken for a call over TCP, and every handler begins with Admit.
void ShowToken(grpc::ClientContext& context, const Credentials& credentials);
absl::StatusOr<Scope> Admit(const grpc::ServerContextBase& context, const Credentials& credentials,
                            Right needed = Right::kEverything);

// A running server with health and reflection. Destroying it cancels its calls and waits for them.
class RpcServer {
 public:
  // `service` must outlive the server.
  static absl::StatusOr<std::unique_ptr<RpcServer>> OnTcp(const Address& address,
                                                          const Credentials& credentials,
                                                          grpc::Service& service);
  // Calls are cancelled within `lease` if their client freezes.
  static absl::StatusOr<std::unique_ptr<RpcServer>> OnUnixSocket(const std::string& path,
                                                                 absl::Duration lease,
                                                                 grpc::Service& service);

  RpcServer(std::unique_ptr<RpcListener> listener, std::unique_ptr<grpc::Server> server,
            Address address);
  ~RpcServer();

  // The address of a TCP server, with port 0 replaced by the actual port.
  const Address& address() const { return address_; }

 private:
  std::unique_ptr<RpcListener> listener_;  // It outlives the calls of `server_`, which use it.
  std::unique_ptr<grpc::Server> server_;
  Address address_;
};

}  // namespace shardkeep
