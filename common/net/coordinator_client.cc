#include "common/net/coordinator_client.h"

#include "common/base/clock.h"
#include "common/net/coordinator_channel.h"
#include "common/net/release.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "shardkeep/v1/coordinator.grpc.pb.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kLongestAttempt = absl::Seconds(30);
constexpr absl::Duration kCheckInterval = absl::Milliseconds(250);

// Waits for the one call on `queue` to end. If `check` fails meanwhile, this cancels the call and
// returns that failure.
absl::Status AwaitOrCancel(grpc::CompletionQueue& queue, grpc::ClientContext& context,
                           const std::function<absl::Status()>& check) {
  absl::Status checked;
  void* tag = nullptr;
  bool ok = false;
  while (queue.AsyncNext(&tag, &ok, absl::ToChronoTime(absl::Now() + kCheckInterval)) ==
         grpc::CompletionQueue::TIMEOUT) {
    if (check && checked.ok()) checked = check();
    if (!checked.ok()) context.TryCancel();
  }
  return checked;
}

}  // namespace

class CoordinatorClient::Impl {
 public:
  using Stub = v1::Coordinator::Stub;

  Impl(const Address& address, const Credentials& credentials)
      : address_(address.ToString()), credentials_(credentials), channel_(address, credentials) {}

  template <typename Request, typename Response>
  using Method = std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (Stub::*)(
      grpc::ClientContext*, const Request&, grpc::CompletionQueue*);

  // Repeats the call for as long as the coordinator is waiting for other members, or restarting.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request,
                                const CallOptions& options) const {
    const Deadline deadline(options.timeout);
    // Even the last attempt gets time for its answer, since the coordinator may act on it.
    const absl::Duration shortest = std::min(options.timeout, absl::Seconds(1));
    absl::Status awaited;  // What the coordinator last said that it was waiting for.
    do {
      if (options.check) SK_RETURN_IF_ERROR(options.check());
      const auto channel = channel_.Await(std::min(shortest, kCheckInterval));
      if (!channel.ok()) {
        awaited = absl::OkStatus();
        if (absl::IsUnavailable(channel.status()) && !options.await_coordinator) break;
        continue;
      }
      grpc::CompletionQueue queue;
      grpc::ClientContext context;
      SetTimeout(context, std::clamp(deadline.left(), shortest, kLongestAttempt));
      ShowToken(context, credentials_);
      Response response;
      grpc::Status outcome;
      Stub stub(*channel);
      (stub.*method)(&context, request, &queue)->Finish(&response, &outcome, &outcome);
      const absl::Status checked = AwaitOrCancel(queue, context, options.check);
      absl::Status status = FromGrpc(outcome);
      if (status.ok()) {
        channel_.OnAnswer(*channel);
        return response;
      }
      SK_RETURN_IF_ERROR(checked);
      if (IsStillWaiting(context)) {
        awaited = status;
      } else if (absl::IsDeadlineExceeded(status)) {
        channel_.OnSilence(*channel);
      } else if (absl::IsUnavailable(status) || absl::IsCancelled(status)) {
        awaited = absl::OkStatus();
        if (!options.await_coordinator) break;
      } else {
        return status;
      }
    } while (!deadline.passed());
    if (!awaited.ok()) {
      return TimedOut("gave up after ", absl::FormatDuration(options.timeout), " of ",
                      awaited.message());
    }
    return Unavailable("cannot reach the coordinator at ", address_,
                       ". Check the address, and that shardkeep-coordinator is running there",
                       credentials_.tls() ? ", with a certificate for coordinator.shardkeep, and "
                                            "that both certificates are of one --tls-ca."
                                          : ", and without TLS.");
  }

  // Makes a call by which a process joins a job. Both sides compare their releases.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Join(Method<Request, Response> method, Request request,
                                const CallOptions& options) const {
    *request.mutable_release() = OwnRelease();
    SK_ASSIGN_OR_RETURN(Response response, Call(method, request, options));
    SK_RETURN_IF_ERROR(CheckReleases(response.release(), request.release()));
    return response;
  }

 private:
  const std::string address_;
  const Credentials credentials_;
  mutable CoordinatorChannel channel_;
};

CoordinatorClient::CoordinatorClient(const Address& address, const Credentials& credentials)
    : impl_(std::make_unique<Impl>(address, credentials)) {}

CoordinatorClient::~CoordinatorClient() = default;

#define SK_DEFINE_CALL(Method, How)                                                                \
  absl::StatusOr<v1::Method##Response> CoordinatorClient::Call(const v1::Method##Request& request, \
                                                               const CallOptions& options) const { \
    return impl_->How(&Impl::Stub::Async##Method, request, options);                               \
  }

SK_DEFINE_CALL(JoinNode, Join)
SK_DEFINE_CALL(ReportExit, Call)
SK_DEFINE_CALL(Register, Join)
SK_DEFINE_CALL(Heartbeat, Call)
SK_DEFINE_CALL(Report, Call)
SK_DEFINE_CALL(OfferModel, Call)
SK_DEFINE_CALL(AnswerPlan, Call)
SK_DEFINE_CALL(PutRendezvous, Call)
SK_DEFINE_CALL(GetRendezvous, Call)
SK_DEFINE_CALL(Recover, Call)
SK_DEFINE_CALL(Drain, Call)
SK_DEFINE_CALL(GetStatus, Call)
SK_DEFINE_CALL(FindModels, Join)
#undef SK_DEFINE_CALL

}  // namespace shardkeep
