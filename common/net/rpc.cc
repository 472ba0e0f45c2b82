#include "common/net/rpc.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/support/server_interceptor.h>

#include <array>
#include <map>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "common/base/limits.h"
#include "common/net/rpc_listener.h"
#include "common/status.h"

namespace shardkeep {
namespace {

// The trailing metadata that tells a server's DEADLINE_EXCEEDED from gRPC's own.
constexpr const char* kStillWaitingKey = "shardkeep-still-waiting";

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
  builder->AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  return builder;
}

grpc::ChannelArguments ChannelArguments(absl::Duration lease) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // A proxy for downloads, set in the environment, must not capture traffic within the cluster.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // Otherwise a new channel would inherit another's connection, and its wait to reconnect.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A coordinator that has moved has another address behind its name.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  if (lease != absl::InfiniteDuration()) {
    for (const auto& [name, value] : KeepaliveArguments(lease)) arguments.SetInt(name, value);
  }
  return arguments;
}

namespace rpc = grpc::experimental;

// All connections of a process share one watcher of the files, since each has a thread.
void WatchCertificates(const Credentials& credentials, rpc::TlsCredentialsOptions& options) {
  constexpr unsigned kSecondsBetweenReads = 2;
  using Watcher = rpc::FileWatcherCertificateProvider;
  ABSL_CONST_INIT static absl::Mutex mutex(absl::kConstInit);
  static auto& watchers = *new std::map<std::array<std::string, 3>, std::shared_ptr<Watcher>>;
  const absl::MutexLock lock(&mutex);
  auto& watcher = watchers[{credentials.key, credentials.certificate, credentials.authority}];
  if (!watcher) {
    watcher = std::make_shared<Watcher>(credentials.key, credentials.certificate,
                                        credentials.authority, kSecondsBetweenReads);
  }
  options.set_certificate_provider(watcher);
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
}

std::shared_ptr<grpc::ServerCredentials> ForServer(const Credentials& credentials) {
  if (!credentials.tls()) return grpc::InsecureServerCredentials();
  rpc::TlsServerCredentialsOptions options(nullptr);
  WatchCertificates(credentials, options);
  options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  return rpc::TlsServerCredentials(options);
}

std::shared_ptr<grpc::ChannelCredentials> ForChannel(const Credentials& credentials) {
  if (!credentials.tls()) return grpc::InsecureChannelCredentials();
  rpc::TlsChannelCredentialsOptions options;
  WatchCertificates(credentials, options);
  return rpc::TlsCredentials(options);
}

// Checks the calls that no handler of ours sees, and tells the listener whose calls are admitted.
class Guard final : public rpc::ServerInterceptorFactoryInterface {
 public:
  Guard(Credentials credentials, RpcListener& listener)
      : credentials_(std::move(credentials)), listener_(listener) {}

  rpc::Interceptor* CreateServerInterceptor(rpc::ServerRpcInfo* call) override {
    grpc::ServerContextBase& context = *call->server_context();
    // Health and reflection have gRPC's own handlers, which would answer anyone.
    if (call->method() != nullptr && absl::StartsWith(call->method(), "/grpc.")) {
      return new OnMetadata([this, &context] {
        if (!Admit(context, credentials_).ok()) context.TryCancel();
      });
    }
    if (!listener_.has_strangers()) return nullptr;
    return new OnMetadata([this, &context] {
      if (Admit(context, credentials_, Right::kReadWeights).ok()) listener_.Trust(context.peer());
    });
  }

 private:
  class OnMetadata final : public rpc::Interceptor {
   public:
    explicit OnMetadata(std::function<void()> action) : action_(std::move(action)) {}

    void Intercept(rpc::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(
              rpc::InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
        action_();
      }
      batch->Proceed();
    }

   private:
    const std::function<void()> action_;
  };

  const Credentials credentials_;
  RpcListener& listener_;
};

// As gRPC's own servers do, this takes the wildcard of IPv4 for that of both protocols.
absl::StatusOr<ListeningPort> ListenForRpcs(const Address& address) {
  if (address.host == "0.0.0.0") {
    if (auto both = ListenAt({"::", address.port}); both.ok()) return both;
  }
  return ListenAt(address);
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

void MarkStillWaiting(grpc::ServerContextBase& context) {
  context.AddTrailingMetadata(kStillWaitingKey, "1");
}

bool IsStillWaiting(const grpc::ClientContext& context) {
  return context.GetServerTrailingMetadata().contains(kStillWaitingKey);
}

void SetTimeout(grpc::ClientContext& context, absl::Duration timeout) {
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
}

std::shared_ptr<grpc::Channel> NewTcpChannel(const std::string& address,
                                             const Credentials& credentials,
                                             const std::string& server, absl::Duration lease) {
  grpc::ChannelArguments arguments = ChannelArguments(lease);
  if (lease != absl::InfiniteDuration()) {
    // Despite its name, this is how long one try to connect may take.
    arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, Milliseconds(lease / 2));
  }
  if (credentials.tls()) arguments.SetSslTargetNameOverride(server);
  // Without the scheme, an address that a peer has made up could name a Unix socket.
  return grpc::CreateCustomChannel("dns:///" + address, ForChannel(credentials), arguments);
}

void ShowToken(grpc::ClientContext& context, const Credentials& credentials) {
  if (credentials.token.empty()) return;
  context.AddMetadata("authorization", "Bearer " + credentials.token);
}

absl::StatusOr<Scope> Admit(const grpc::ServerContextBase& context, const Credentials& credentials,
                            Right needed) {
  if (!credentials.any()) return Scope();
  absl::string_view token;
  if (const auto found = context.client_metadata().find("authorization");
      found != context.client_metadata().end()) {
    token = absl::StripPrefix({found->second.data(), found->second.size()}, "Bearer ");
  }
  std::vector<std::string> names;
  if (const auto peer = credentials.tls() ? context.auth_context() : nullptr) {
    for (const grpc::string_ref& name : peer->FindPropertyValues(GRPC_X509_SAN_PROPERTY_NAME)) {
      names.emplace_back(name.data(), name.size());
    }
  }
  return credentials.Admit(token, names, needed);
}

std::shared_ptr<grpc::Channel> NewUnixChannel(const std::string& target, absl::Duration lease) {
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(),
                                   ChannelArguments(lease));
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::OnTcp(const Address& address,
                                                            const Credentials& credentials,
                                                            grpc::Service& service) {
  SK_RETURN_IF_ERROR(credentials.CheckMayListen(address));
  SK_ASSIGN_OR_RETURN(ListeningPort port, ListenForRpcs(address));
  const auto builder = NewBuilder(service);
  auto listener = std::make_unique<RpcListener>(*builder, ForServer(credentials));
  std::vector<std::unique_ptr<rpc::ServerInterceptorFactoryInterface>> guards;
  guards.push_back(std::make_unique<Guard>(credentials, *listener));
  builder->experimental().SetInterceptorCreators(std::move(guards));
  auto server = builder->BuildAndStart();
  if (server == nullptr) return Unavailable("cannot listen on ", address.ToString(), ".");
  listener->ServeTcp(std::move(port.sockets));
  return std::make_unique<RpcServer>(std::move(listener), std::move(server),
                                     Address{address.host, port.address.port});
}

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::OnUnixSocket(const std::string& path,
                                                                   absl::Duration lease,
                                                                   grpc::Service& service) {
  const auto builder = NewBuilder(service);
  for (const auto& [name, value] : KeepaliveArguments(lease)) {
    builder->AddChannelArgument(name, value);
  }
  auto listener = std::make_unique<RpcListener>(*builder, grpc::InsecureServerCredentials());
  auto server = builder->BuildAndStart();
  if (server == nullptr) return Unavailable("cannot listen on ", path, ".");
  SK_RETURN_IF_ERROR(listener->ServeUnixSocket(path));
  return std::make_unique<RpcServer>(std::move(listener), std::move(server), Address{});
}

RpcServer::RpcServer(std::unique_ptr<RpcListener> listener, std::unique_ptr<grpc::Server> server,
                     Address address)
    : listener_(std::move(listener)), server_(std::move(server)), address_(std::move(address)) {}

RpcServer::~RpcServer() {
  listener_->Stop();
  server_->Shutdown(std::chrono::system_clock::now());
}

}  // namespace shardkeep
