#include "client/embedded/embedded.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_split.h"
#include "common/base/clock.h"
#include "common/base/defaults.h"
#include "common/base/logging.h"
#include "common/net/coordinator_client.h"
#include "common/net/local_secret.h"
#include "common/sharding/wire.h"
#include "server/job_store.h"
#include "server/service.h"
#include "worker/base/flags.h"
#include "worker/service/worker.h"

namespace shardkeep {
namespace {

// Owns the worker and the coordinator that run in this process.
class Daemons {
 public:
  absl::StatusOr<SessionOptions> Start(const EmbeddedOptions& options) {
    SK_RETURN_IF_ERROR(ReadSettings(options));
    std::string address = options.coordinator;
    if (address.empty()) {
      SK_ASSIGN_OR_RETURN(address, FindCoordinator(options));
    }
    SK_ASSIGN_OR_RETURN(settings_.coordinator, Address::Parse(address));
    LocalSecret::Complete(settings_.credentials, settings_.coordinator);
    // The ranks of a host share their environment variables, but each needs its own port.
    for (int* port : {&settings_.metrics_port, &settings_.peer_port}) {
      if (*port != 0) *port += settings_.local_rank;
    }
    SK_ASSIGN_OR_RETURN(settings_.backend.device,
                        OpenDevice(settings_.device, options.gpu.value_or(settings_.local_rank)));
    settings_.backend.handoff = std::make_shared<Handoff>();
    SK_ASSIGN_OR_RETURN(worker_, Worker::Start(settings_, [&] {
                          const bool stop = options.interrupted && options.interrupted();
                          return stop ? absl::CancelledError("interrupted") : absl::OkStatus();
                        }));
    return SessionOptions{.interrupted = options.interrupted,
                          .release_memory = options.release_memory,
                          .channel = worker_->NewChannel(),
                          .device = settings_.backend.device,
                          .handoff = settings_.backend.handoff,
                          .unsupervised = options.coordinator.empty()};
  }

  absl::Status Stop(Ending ending, const std::string& reason, const EmbeddedOptions& options) {
    const bool finished = ending == Ending::kFinished || ending == Ending::kCutShort;
    const std::string sentence = absl::StrCat("rank ", settings_.rank, "'s trainer ",
                                              reason.empty() ? "has ended" : reason, ".");
    const auto check = [&] {
      const bool stop = options.interrupted && options.interrupted();
      return stop ? absl::CancelledError("interrupted") : absl::OkStatus();
    };
    absl::Status safe = finished ? absl::OkStatus() : worker_->MakeSafe(sentence, check);
    if (absl::IsCancelled(safe)) return safe;
    // Stop waiting if the coordinator is gone, since only it can say that the others have finished.
    worker_->FinishWork(
        [&] { return (!options.keep_serving || options.keep_serving()) && OthersAreLeft(); });
    if (ending == Ending::kCutShort) safe = worker_->MakeSafe(sentence, check);
    worker_ = nullptr;
    // The other ranks learn from the coordinator that they may stop, so it stays for up to a lease.
    const Deadline deadline(absl::Seconds(lease_));
    while (coordinator_ && OthersAreLeft() && !deadline.passed()) {
      absl::SleepFor(absl::Milliseconds(10));
    }
    coordinator_ = nullptr;
    secret_ = {};
    return safe;
  }

 private:
  absl::Status ReadSettings(const EmbeddedOptions& options) {
    Flags flags("shardkeep", "");
    WorkerFlags worker(flags);
    AddLeaseFlag(flags, lease_);
    // In a job that has changed its size, a member's rank may no longer be its trainer's.
    const char* member = options.coordinator.empty() ? nullptr : std::getenv("SHARDKEEP_MEMBER");
    SK_RETURN_IF_ERROR(
        flags.Parse({member != nullptr ? absl::StrCat("--rank=", member)
                                       : absl::StrCat("--rank=", options.rank),
                     absl::StrCat("--world-size=", options.world_size), "--job=" + options.job,
                     "--device=" + options.device, "--socket=unused"}));
    SK_ASSIGN_OR_RETURN(settings_, worker.Options());
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> FindCoordinator(const EmbeddedOptions& options) {
    Credentials& credentials = settings_.credentials;
    std::string address;
    if (options.rank == 0) {
      std::string host = settings_.host;
      if (host.empty()) {
        SK_ASSIGN_OR_RETURN(host, LocalHostTowards({options.first_host, 1}));
      }
      secret_ = LocalSecret::MakeUnlessSet(credentials);
      SK_ASSIGN_OR_RETURN(
          coordinator_, CoordinatorServer::Start(
                            {{host, 0}, JobStore::kInMemory, absl::Seconds(lease_), credentials}));
      const absl::Status published = secret_.Publish(coordinator_->address());
      if (!published.ok()) LogError(published.message());
      // A secret that is made here travels with the address.
      address =
          coordinator_->address().ToString() + (secret_.made() ? " " + credentials.token : "");
    }
    if (options.world_size > 1 && !options.share_address) {
      return Invalid("several ranks need a coordinator, or a way to share rank 0's address.");
    }
    if (options.world_size > 1) {
      SK_ASSIGN_OR_RETURN(address, options.share_address(address));
    }
    const std::pair<std::string, std::string> parts = absl::StrSplit(address, ' ');
    if (!parts.second.empty()) credentials.token = parts.second;
    return parts.first;
  }

  bool OthersAreLeft() const {
    v1::GetStatusRequest request;
    request.set_job(settings_.job);
    const auto status = CoordinatorClient(settings_.coordinator, settings_.credentials)
                            .Call(request, {.timeout = absl::Seconds(1)});
    return status.ok() && std::ranges::any_of(status->jobs(), [](const v1::Job& job) {
             return std::ranges::any_of(job.members(), HasWorker);
           });
  }

  WorkerOptions settings_;
  double lease_ = kDefaultLeaseSeconds;
  LocalSecret secret_;
  std::unique_ptr<CoordinatorServer> coordinator_;
  std::unique_ptr<Worker> worker_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Session>> ConnectEmbedded(const EmbeddedOptions& options) {
  // By default only errors are logged, since the trainer's calls return the failures that matter.
  const char* level = std::getenv("SHARDKEEP_LOG_LEVEL");
  const char* format = std::getenv("SHARDKEEP_LOG_FORMAT");
  InitLogging({"worker", format != nullptr && std::string_view(format) == "json", options.job,
               options.rank},
              SeverityNamed(level == nullptr ? "error" : level));
  auto daemons = std::make_unique<Daemons>();
  SK_ASSIGN_OR_RETURN(SessionOptions session, daemons->Start(options));
  // A forked child has none of the threads that the destructor would wait for.
  const std::shared_ptr<Daemons> shared(daemons.release(), [parent = getpid()](Daemons* held) {
    if (getpid() == parent) delete held;
  });
  session.on_closed = [shared, options](Ending ending, const std::string& reason) {
    return shared->Stop(ending, reason, options);
  };
  return Session::Connect(session);
}

}  // namespace shardkeep
