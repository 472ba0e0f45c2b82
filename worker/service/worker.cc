#include "worker/service/worker.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstring>

#include "common/base/logging.h"
#include "common/net/http_server.h"
#include "common/net/rpc.h"
#include "worker/base/metrics.h"
#include "worker/collectives/nccl/nccl_api.h"
#include "worker/peers/registration.h"
#include "worker/service/embedded_channel.h"
#include "worker/service/services.h"

namespace shardkeep {
namespace {

// gRPC replaces whatever socket is at a path, even one that another worker is serving.
absl::Status CheckSocketIsFree(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  const FileDescriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return absl::OkStatus();
  }
  return Unavailable(path, " is in use by another process. Choose another --socket.");
}

absl::Status ChooseHosts(WorkerOptions& options) {
  if (options.host.empty()) {
    SK_ASSIGN_OR_RETURN(options.host, LocalHostTowards(options.coordinator));
  }
  options.gloo_host = options.host;
  const char* const names = std::getenv("GLOO_SOCKET_IFNAME");
  if (names == nullptr || *names == '\0' || IsLoopback({options.host}).value_or(true)) {
    return absl::OkStatus();
  }
  const auto host = HostOfInterface(absl::string_view(names, std::strcspn(names, ",")));
  if (!host.ok()) return Invalid(host.status().message(), " Change $GLOO_SOCKET_IFNAME.");
  options.gloo_host = *host;
  return absl::OkStatus();
}

// NCCL must lock the memory that it gives to an RDMA card, and otherwise fails or uses sockets.
void AllowLockedMemory() {
  constexpr rlim_t kEnough = rlim_t{1} << 30;
  rlimit limit{};
  if (access("/dev/infiniband", F_OK) != 0 || getrlimit(RLIMIT_MEMLOCK, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_max >= kEnough) return;
  LogWarning("this process may lock only ", limit.rlim_max >> 20, " MiB of memory, which is too ",
             "little for RDMA. Make memlock unlimited for slurmd, or for the container runtime.");
}

absl::Status CompleteBackend(WorkerOptions& options) {
  Backend& backend = options.backend;
  if (!backend.device) {
    SK_ASSIGN_OR_RETURN(backend.device, OpenDevice(options.device, options.local_rank));
  }
  const DeviceInfo& device = backend.device->info();
  if (device.kind == DeviceKind::kCuda && !backend.nccl) {
    AllowLockedMemory();
    if (options.share_gpu) PoseAsOwnHost(options.rank);
    SK_ASSIGN_OR_RETURN(backend.nccl, LoadNccl());
  }
  if (!device.shareable && !backend.handoff) {
    LogWarning("GPU ", device.index,
               " does not run under MPS, so this worker and its trainer will ",
               "take turns on it, and nothing overlaps. Start MPS, or use embedded mode.");
  }
  return absl::OkStatus();
}

}  // namespace

// Each part may use those above it.
struct Worker::Parts {
  ~Parts() {
    // Peers should hear that the worker stopped, and not that its trainer did.
    if (membership) membership->Deregister();
    table.Clear(Aborted("rank ", options.rank, "'s worker was stopped."));
    trainer_server = nullptr;
    if (channel) channel->Close();
    peer_server = nullptr;
    table.Clear(absl::CancelledError());  // This drops models that were opened meanwhile.
  }

  TrainerSession::Factory SessionFactory() {
    return [this](Reply send) {
      return std::make_unique<TrainerSession>(options, *membership, telemetry, collectives, table,
                                              std::move(send));
    };
  }

  HttpServer::Pages Pages() {
    using Page = HttpServer::Page;
    return {
        {"/metrics", [this] { return Page{MetricsText(telemetry, options.job, options.rank)}; }},
        {"/ready", [this] {
           return table.AnyConnected() ? Page{"ready\n"}
                                       : Page{.body = "no shards yet\n", .status = 503};
         }}};
  }

  WorkerOptions options;
  Telemetry telemetry;
  SmallCollectiveServer collectives;
  ModelTable table{options, telemetry};
  std::unique_ptr<HttpServer> metrics;
  std::unique_ptr<grpc::Service> peer_service;
  std::unique_ptr<RpcServer> peer_server;
  std::unique_ptr<Membership> membership;
  std::unique_ptr<grpc::Service> trainer_service;
  std::unique_ptr<RpcServer> trainer_server;
  std::shared_ptr<EmbeddedChannel> channel;  // An embedded worker has this instead of those two.
};

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(WorkerOptions options,
                                                      const std::function<absl::Status()>& check) {
  auto parts = std::make_unique<Parts>();
  SK_RETURN_IF_ERROR(CompleteBackend(options));
  SK_ASSIGN_OR_RETURN(auto registration, DescribeWorker(options, *options.backend.device));
  const bool embedded = options.backend.handoff != nullptr;
  if (!embedded) SK_RETURN_IF_ERROR(CheckSocketIsFree(options.socket_path));
  SK_RETURN_IF_ERROR(ChooseHosts(options));
  SK_RETURN_IF_ERROR(options.credentials.CheckFitsJob(options.job));
  options.credentials = options.credentials.ForJob(options.job);
  parts->options = options;

  parts->peer_service =
      NewPeerService(parts->options, parts->telemetry, parts->table, parts->collectives);
  SK_ASSIGN_OR_RETURN(parts->peer_server,
                      RpcServer::OnTcp({options.host, options.peer_port}, options.credentials,
                                       *parts->peer_service));
  SK_ASSIGN_OR_RETURN(parts->metrics,
                      HttpServer::Start({options.host, options.metrics_port}, parts->Pages()));
  registration.mutable_worker()->set_metrics_address(parts->metrics->address().ToString());
  registration.mutable_worker()->set_peer_address(parts->peer_server->address().ToString());
  SK_ASSIGN_OR_RETURN(
      parts->membership,
      Membership::Join(options.coordinator, options.credentials, std::move(registration),
                       {options.connect_timeout, check}, parts->table));

  parts->table.Serve(*parts->membership);
  if (embedded) return std::unique_ptr<Worker>(new Worker(std::move(parts)));
  parts->trainer_service =
      NewWorkerService(parts->options, *parts->membership, parts->table, parts->SessionFactory());
  SK_ASSIGN_OR_RETURN(parts->trainer_server,
                      RpcServer::OnUnixSocket(options.socket_path, parts->membership->lease(),
                                              *parts->trainer_service));
  if (chmod(options.socket_path.c_str(), S_IRUSR | S_IWUSR) != 0) {
    return SystemError("cannot make ", options.socket_path, " private");
  }
  return std::unique_ptr<Worker>(new Worker(std::move(parts)));
}

Worker::Worker(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Worker::~Worker() = default;

void Worker::FinishWork(const std::function<bool()>& keep_serving) {
  // This wait ends within seconds, as results that nobody fetches expire.
  for (Backoff backoff; parts_->collectives.AnyUnfetched();) backoff.Pause();
  // No peer needs this worker's shards, and the others go on sooner once it is gone.
  if (const auto kept = parts_->table.LastKept(); kept && !kept->holds_shards()) return;
  const Deadline own_work(parts_->options.timeout);
  for (Backoff backoff; parts_->table.AnyAtWork() && !own_work.passed();) backoff.Pause();
  // A peer may not have read all of our data yet. But it may also be stuck until this process ends.
  const Deadline peers(parts_->membership->lease());
  for (Backoff backoff; !parts_->table.HeldModels().empty() && !peers.passed();) backoff.Pause();
  const Deadline readers(parts_->options.timeout);
  while (!parts_->table.HeldModels().empty() && !readers.passed() && keep_serving()) {
    absl::SleepFor(absl::Milliseconds(100));
  }
}

bool Worker::Drain(const Check& check) {
  const std::shared_ptr<ModelRuntime> kept = parts_->table.Kept();
  if (!kept || !kept->has_trainer() || !parts_->membership->AskToLeave().ok()) return false;
  LogInfo("handing this member's state over");
  const auto await = [&](absl::Duration timeout, const auto& done) {
    const Deadline deadline(timeout);
    while (!done() && kept->kept() && !deadline.passed() && check().ok()) {
      absl::SleepFor(absl::Milliseconds(10));
    }
    return done();
  };
  const auto has_left = [&] {
    return parts_->membership->job_view().roster_state() == v1::ROSTER_STATE_REMOVED;
  };
  if (!await(parts_->options.timeout, has_left)) return false;
  await(parts_->membership->lease(), [&] { return !kept->has_trainer(); });
  return true;
}

void Worker::OutlastTrainer(const Check& check) {
  constexpr absl::Duration kForTheLauncher = absl::Seconds(2);
  const Deadline deadline(parts_->options.grace + kForTheLauncher);
  while (!parts_->table.HeldModels().empty() && !deadline.passed() && check().ok()) {
    absl::SleepFor(absl::Milliseconds(10));
  }
}

absl::Status Worker::MakeSafe(const std::string& reason, const Check& check) {
  const std::shared_ptr<ModelRuntime> model = parts_->table.Kept();
  if (model) model->ExitWhenSafe(reason);
  while (model && model->holds_shards()) {  // Each of the model's own waits has a deadline.
    SK_RETURN_IF_ERROR(check());
    absl::SleepFor(absl::Milliseconds(5));
  }
  const std::optional<v1::StopOutcome> outcome = parts_->table.LastOutcome();
  return !outcome || outcome->saved() ? absl::OkStatus() : Unavailable(outcome->summary());
}

std::shared_ptr<WorkerChannel> Worker::NewChannel() {
  if (parts_->channel) parts_->channel->Close();
  return parts_->channel = std::make_shared<EmbeddedChannel>(
             DescribeToTrainer(parts_->options, *parts_->membership), parts_->SessionFactory());
}

std::string Worker::address() const { return "unix:" + parts_->options.socket_path; }

const Address& Worker::metrics_address() const { return parts_->metrics->address(); }

}  // namespace shardkeep
