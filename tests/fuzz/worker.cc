#include "common/base/limits.h"
#include "common/net/coordinator_client.h"
#include "common/net/peer_client.h"
#include "common/sharding/tracked_state.h"
#include "tests/fuzz/source.h"
#include "tests/fuzz/targets.h"
#include "tests/support/local_cluster.h"
#include "worker/protocol/committer.h"

namespace shardkeep {
namespace {

// A worker whose model has taken a step, and so has all its arrays.
class LiveWorker {
 public:
  LiveWorker() {
    const ModelSpec spec{
        .tensors = {{"a", {200}}, {.name = "b", .shape = {3}, .dtype = DType::kBFloat16}},
        .level = Level::kPGOs,
        .bucket_cap = 64};
    const auto gradient = std::make_shared<std::vector<float>>(200, 1);
    const ParameterGroup group{"adam", {{"lr", 0.1}}, {0}};
    model_ = Must(cluster_.sessions[0]->Open(spec));
    EXPECT_OK(model_->Start());
    EXPECT_OK(model_->AddGradient(0, {gradient->data(), DType::kFloat32, gradient}));
    Must(model_->Step({&group, 1}));
    const v1::Job job =
        Must(CoordinatorClient(cluster_.address).Call(v1::GetStatusRequest(), {kCallTimeout}))
            .jobs(0);
    address_ = job.members(0).worker().peer_address();
    model_id_ = job.groups(0).models(0).id();
  }

  template <typename Request>
  bool Send(Source& source) {
    Request request;
    request.set_job("job");
    if constexpr (requires { request.model_id(); }) request.set_model_id(model_id_);
    source.Alter(request);
    // For a later version than the model's, or for other members, the worker would rightly wait.
    if constexpr (requires { request.version(); }) {
      request.set_version(std::min<uint64_t>(request.version(), 1));
    }
    if constexpr (requires { request.members(); }) {
      if (request.members() > 1 && request.members() <= kMaxMembers) request.set_members(1);
    }
    return client_.Call(address_, request, kCallTimeout).ok();
  }

 private:
  static constexpr absl::Duration kCallTimeout = absl::Seconds(10);

  LocalCluster cluster_{{"fuzzed", 1}};
  std::unique_ptr<Model> model_;
  PeerClient client_{{}};
  std::string address_;
  uint64_t model_id_ = 0;
};

template <typename Message>
Message Drawn(Source& source) {
  Message message;
  source.Alter(message);
  return message;
}

}  // namespace

bool FuzzWorker(std::span<const uint8_t> input) {
  static LiveWorker& worker = *new LiveWorker();
  constexpr int kRequestsPerInput = 8;
  Source source(input);
  Committer committer(GenerationId{1}, /*rank=*/0, /*children=*/{1, 2});
  TrackedState tracked;
  bool accepted = false;
  for (int count = 0; count < kRequestsPerInput && !source.empty(); ++count) {
    const int kind = source.Below(7);
    if (kind == 0) accepted = worker.Send<v1::ReadRequest>(source) || accepted;
    if (kind == 1) accepted = worker.Send<v1::ReadMetadataRequest>(source) || accepted;
    if (kind == 2) accepted = worker.Send<v1::InspectRequest>(source) || accepted;
    if (kind == 3) accepted = worker.Send<v1::AllGatherRequest>(source) || accepted;
    // These would rightly end the live model.
    if (kind == 4) committer.Receive(Drawn<v1::Ballot>(source)).IgnoreError();
    if (kind == 5) committer.Witness(Drawn<v1::Decision>(source)).IgnoreError();
    if (kind == 6 && tracked.Apply(Drawn<v1::Chunk>(source)).ok()) tracked.Join();
  }
  return accepted;
}

}  // namespace shardkeep
