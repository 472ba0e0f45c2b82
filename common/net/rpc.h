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

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

void SetTimeout(grpc::ClientContext& context, absl::Duration timeout);

// Under TLS the server must have a certificate with the DNS name `server`.
std::shared_ptr<grpc::Channel> NewTcpChannel(const std::string& address,
                                             const Credentials& credentials,
                                             const std::string& server);
// With a `lease`, calls on the channel fail within that time if the server freezes.
std::shared_ptr<grpc::Channel> NewUnixChannel(const std::string& target,
                                              absl::Duration lease = absl::InfiniteDuration());

// Every client calls ShowToken for a call over TCP, and every handler begins with Admit.
void ShowToken(grpc::ClientContext& context, const Credentials& credentials);
absl::StatusOr<Scope> Admit(const grpc::ServerContextBase& context, const Credentials& credentials);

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

  RpcServer(std::unique_ptr<grpc::Server> server, Address address)
      : server_(std::move(server)), address_(std::move(address)) {}
  ~RpcServer();

  // The address of a TCP server, with port 0 replaced by the actual port.
  const Address& address() const { return address_; }

 private:
  std::unique_ptr<grpc::Server> server_;
  Address address_;
};

}  // namespace shardkeep
