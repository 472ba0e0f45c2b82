#include "common/net/peer_client.h"

#include <map>
#include <set>

#include "absl/synchronization/mutex.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "shardkeep/v1/peer.grpc.pb.h"

namespace shardkeep {

class PeerClient::Impl {
 public:
  using Stub = v1::Peer::Stub;

  Impl(Credentials credentials, absl::Duration lease)
      : credentials_(std::move(credentials)), lease_(lease) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const std::string& address, const Request& request,
                                absl::Duration timeout) {
    grpc::ClientContext context;
    SetTimeout(context, timeout);
    ShowToken(context, credentials_);
    Stub* const stub = Begin(address, request.job(), context);
    if (stub == nullptr) return absl::CancelledError("the call was aborted");
    Response response;
    const absl::Status status = FromGrpc((stub->*method)(&context, request, &response));
    const absl::MutexLock lock(&mutex_);
    calls_.erase(&context);
    SK_RETURN_IF_ERROR(status);
    return response;
  }

  void Abort() {
    const absl::MutexLock lock(&mutex_);
    aborted_ = true;
    for (grpc::ClientContext* call : calls_) call->TryCancel();
  }

 private:
  Stub* Begin(const std::string& address, const std::string& job, grpc::ClientContext& context) {
    const absl::MutexLock lock(&mutex_);
    if (aborted_) return nullptr;
    std::unique_ptr<Stub>& stub = stubs_[address];
    if (!stub) {
      stub = v1::Peer::NewStub(
          NewTcpChannel(address, credentials_, Credentials::NameOfJob(job), lease_));
    }
    calls_.insert(&context);
    return stub.get();
  }

  const Credentials credentials_;
  const absl::Duration lease_;
  absl::Mutex mutex_;
  std::map<std::string, std::unique_ptr<Stub>> stubs_ ABSL_GUARDED_BY(mutex_);
  std::set<grpc::ClientContext*> calls_ ABSL_GUARDED_BY(mutex_);
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
};

PeerClient::PeerClient(Credentials credentials, absl::Duration lease)
    : impl_(std::make_unique<Impl>(std::move(credentials), lease)) {}

PeerClient::~PeerClient() = default;

void PeerClient::Abort() { impl_->Abort(); }

#define SK_DEFINE_CALL(Method, Response)                                                       \
  absl::StatusOr<v1::Response> PeerClient::Call(Peer peer, const v1::Method##Request& request, \
                                                absl::Duration timeout) {                      \
    return impl_->Call(&Impl::Stub::Method, peer, request, timeout);                           \
  }

SK_DEFINE_CALL(Vote, Decision)
SK_DEFINE_CALL(Barrier, BarrierResponse)
SK_DEFINE_CALL(Read, ReadResponse)
SK_DEFINE_CALL(Witness, WitnessResponse)
SK_DEFINE_CALL(Replicate, ReplicateResponse)
SK_DEFINE_CALL(ReadMetadata, ReadMetadataResponse)
SK_DEFINE_CALL(AllGather, AllGatherResponse)
SK_DEFINE_CALL(Stop, StopResponse)
SK_DEFINE_CALL(WriteShard, WriteShardResponse)
SK_DEFINE_CALL(Inspect, InspectResponse)
SK_DEFINE_CALL(Pin, PinResponse)
SK_DEFINE_CALL(Pull, PullResponse)
SK_DEFINE_CALL(Unpin, UnpinResponse)
#undef SK_DEFINE_CALL

}  // namespace shardkeep
