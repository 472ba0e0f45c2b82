#include "common/rpc.h"

#include <array>
#include <utility>

#include "common/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

int Milliseconds(absl::Duration duration) {
  return static_cast<int>(absl::ToInt64Milliseconds(duration));
}

// HTTP/2 pings are answered by gRPC's own threads, so a process that is merely busy passes, and
// only one that is stopped or cut off does not.
std::array<std::pair<const char*, int>, 3> KeepaliveArguments(absl::Duration lease) {
  return {{{GRPC_ARG_KEEPALIVE_TIME_MS, Milliseconds(lease / 5)},
           {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, Milliseconds(lease / 2)},
           {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0}}};
}

std::unique_ptr<grpc::ServerBuilder> NewBuilder(grpc::Service& service) {
  grpc::EnableDefaultHealthCheckService(true);
  auto builder = std::make_unique<grpc::ServerBuilder>();
  builder->RegisterService(&service);
  builder->SetMaxReceiveMessageSize(kMaxMessageBytes);
  // By default a second server would share a busy port without a word.
  builder->AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder->AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  return builder;
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  // The message travels in a header, and gRPC drops a response whose headers exceed 8 KiB.
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxTextBytes / 2))};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

void SetTimeout(grpc::ClientContext& context, absl::Duration timeout) {
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
}

std::shared_ptr<grpc::Channel> NewChannel(const std::string& target, absl::Duration lease) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // A proxy for downloads, set in the environment, must not capture traffic within the cluster.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  if (lease != absl::InfiniteDuration()) {
    for (const auto& [name, value] : KeepaliveArguments(lease)) arguments.SetInt(name, value);
  }
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::OnTcp(const Address& address,
                                                            grpc::Service& service) {
  SK_RETURN_IF_ERROR(ProbePort(address).status());
  const auto builder = NewBuilder(service);
  int port = 0;
  builder->AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &port);
  auto server = builder->BuildAndStart();
  if (server == nullptr) return Unavailable("cannot listen on ", address.ToString(), ".");
  return std::make_unique<RpcServer>(std::move(server), Address{address.host, port});
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::OnUnixSocket(const std::string& path,
                                                                   absl::Duration lease,
                                                                   grpc::Service& service) {
  const auto builder = NewBuilder(service);
  for (const auto& [name, value] : KeepaliveArguments(lease)) {
    builder->AddChannelArgument(name, value);
  }
  builder->AddListeningPort(absl::StrCat("unix:", path), grpc::InsecureServerCredentials());
  auto server = builder->BuildAndStart();
  if (server == nullptr) {
    return Unavailable("cannot listen on ", path,
                       ". Choose a path of under 108 bytes in a directory that you can write to.");
  }
  return std::make_unique<RpcServer>(std::move(server), Address{});
}

RpcServer::~RpcServer() { server_->Shutdown(std::chrono::system_clock::now()); }

}  // namespace shardkeep
