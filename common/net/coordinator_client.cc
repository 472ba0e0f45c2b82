#include "common/net/coordinator_client.h"

#include "absl/strings/match.h"
#include "common/base/clock.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "shardkeep/v1/coordinator.grpc.pb.h"

namespace shardkeep {

class CoordinatorClient::Impl {
 public:
  using Stub = v1::Coordinator::Stub;

  Impl(const Address& address, const Credentials& credentials)
      : address_(address.ToString()),
        credentials_(credentials),
        stub_(v1::Coordinator::NewStub(
            NewTcpChannel(address_, credentials, Credentials::kCoordinatorName))) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, const CallOptions& patience) const {
    const absl::Duration attempt = patience.check ? absl::Seconds(1) : patience.timeout;
    const Deadline deadline(patience.timeout);
    absl::Status awaited;  // What the coordinator last said that it was waiting for.
    do {
      if (patience.check) SK_RETURN_IF_ERROR(patience.check());
      grpc::ClientContext context;
      SetTimeout(context, attempt);
      ShowToken(context, credentials_);
      context.set_wait_for_ready(patience.await_coordinator);
      Response response;
      const absl::Status status = FromGrpc((*stub_.*method)(&context, request, &response));
      if (status.ok()) return response;
      if (absl::IsDeadlineExceeded(status)) {
        if (absl::StartsWith(status.message(), "waiting")) awaited = status;
      } else if (absl::IsUnavailable(status) || absl::IsCancelled(status)) {
        awaited = absl::OkStatus();
        if (!patience.await_coordinator) break;
      } else {
        return status;
      }
    } while (!deadline.passed());
    if (!awaited.ok()) {
      return TimedOut("gave up after ", absl::FormatDuration(patience.timeout), " of ",
                      awaited.message());
    }
    return Unavailable("cannot reach the coordinator at ", address_,
                       ". Check the address, and that shardkeep-coordinator is running there",
                       credentials_.tls() ? ", with a certificate for coordinator.shardkeep, and "
                                            "that both certificates are of one --tls-ca."
                                          : ", and without TLS.");
  }

 private:
  const std::string address_;
  const Credentials credentials_;
  const std::unique_ptr<Stub> stub_;
};

CoordinatorClient::CoordinatorClient(const Address& address, const Credentials& credentials)
    : impl_(std::make_unique<Impl>(address, credentials)) {}

CoordinatorClient::~CoordinatorClient() = default;

#define SK_DEFINE_CALL(Method)                                                 \
  absl::StatusOr<v1::Method##Response> CoordinatorClient::Call(                \
      const v1::Method##Request& request, const CallOptions& patience) const { \
    return impl_->Call(&Impl::Stub::Method, request, patience);                \
  }

SK_DEFINE_CALL(JoinNode)
SK_DEFINE_CALL(ReportExit)
SK_DEFINE_CALL(Register)
SK_DEFINE_CALL(Heartbeat)
SK_DEFINE_CALL(Report)
SK_DEFINE_CALL(OfferModel)
SK_DEFINE_CALL(AnswerPlan)
SK_DEFINE_CALL(PutRendezvous)
SK_DEFINE_CALL(GetRendezvous)
SK_DEFINE_CALL(Recover)
SK_DEFINE_CALL(Drain)
SK_DEFINE_CALL(GetStatus)
#undef SK_DEFINE_CALL

}  // namespace shardkeep
