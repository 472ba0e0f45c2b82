#include "bench/swarm/simulated_worker.h"

#include "absl/strings/str_format.h"
#include "bench/swarm/crowd.h"
#include "common/sharding/worker_directory.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr int kWorkersOnAHost = 8;
constexpr size_t kNcclIdBytes = 128;
constexpr size_t kSocketNameBytes = 32;

struct NoTensors final : ShardLifecycle::State {
  bool Ready() const override { return true; }
  absl::Status Apply() override { return absl::OkStatus(); }
  void Drop() override {}
  bool early() const override { return false; }
  void RollBack() override {}
  int64_t steps() const override { return 0; }
  std::vector<int> places() const override { return {}; }
};

// It is as large as a real worker's. Nobody calls these addresses.
v1::WorkerInfo InfoOf(int rank) {
  const std::string host = absl::StrFormat("gpu-%04d.cluster.invalid", rank / kWorkersOnAHost);
  v1::WorkerInfo info;
  info.set_pid(1000 + rank);
  info.set_hostname(host);
  info.set_host_id(host + "/00000000-0000-0000-0000-000000000000/4026531840/1000");
  info.set_failure_domain(host);
  info.set_device("cuda");
  info.set_free_bytes(int64_t{80} << 30);
  info.add_transports(v1::TRANSPORT_NCCL);
  info.set_peer_address(absl::StrCat(host, ":", 7480 + rank % kWorkersOnAHost));
  info.set_metrics_address(absl::StrCat(host, ":", 9400 + rank % kWorkersOnAHost));
  return info;
}

}  // namespace

template <typename Request>
auto SimulatedWorker::Call(Request request) {
  return membership_->Call(std::move(request), kSwarmTimeout, absl::OkStatus);
}

absl::Status SimulatedWorker::Register(const Address& coordinator) {
  v1::RegisterRequest request;
  request.mutable_caller()->set_job("swarm");
  request.mutable_caller()->set_rank(rank_);
  request.set_world_size(world_size_);
  *request.mutable_worker() = InfoOf(rank_);
  SK_ASSIGN_OR_RETURN(membership_,
                      Membership::Join(coordinator, {}, request, {kSwarmTimeout}, *this));
  return absl::OkStatus();
}

absl::Status SimulatedWorker::Open(const v1::ModelSpec& spec, uint64_t plan_digest) {
  v1::ReportRequest attached;
  attached.mutable_change()->set_state(v1::MEMBER_STATE_TRAINING);
  membership_->Report(std::move(attached));

  v1::OfferModelRequest offer;
  for (int rank = 0; rank < world_size_; ++rank) offer.add_group(rank);
  const std::vector<int> group(offer.group().begin(), offer.group().end());
  offer.set_offer_id(offer_id_);
  *offer.mutable_spec() = spec;
  SK_ASSIGN_OR_RETURN(v1::OfferModelResponse proposal, Call(std::move(offer)));
  SK_RETURN_IF_ERROR(TakeDirectory(proposal, group).status());
  if (proposal.plan_digest() != plan_digest) return absl::InternalError("the plans differ");
  model_ = proposal.model();
  {
    const absl::MutexLock lock(&mutex_);
    held_ = ModelId{model_.id()};
  }
  v1::AnswerPlanRequest answer;
  *answer.mutable_model() = model_;
  SK_RETURN_IF_ERROR(Call(std::move(answer)).status());
  lifecycle_.Begin(std::make_shared<NoTensors>(), model_.generation());
  return Rendezvous(0);
}

absl::Status SimulatedWorker::Keep() {
  v1::RecoverRequest::Fault fault;
  fault.set_planned(true);
  fault.mutable_policy()->set_replicas(1);
  fault.mutable_policy()->set_elastic(true);
  fault.mutable_policy()->set_min_members(1);
  return Recover(std::move(fault));
}

absl::Status SimulatedWorker::Outlive() {
  {
    const auto ended = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return heard_generation_ > model_.generation();
    };
    const absl::MutexLock lock(&mutex_);
    if (!mutex_.AwaitWithTimeout(absl::Condition(&ended), kSwarmTimeout)) {
      return TimedOut("rank ", rank_, " has not heard of the loss");
    }
  }
  v1::RecoverRequest::Fault fault;
  fault.set_cause("another member has ended the generation.");
  return Recover(std::move(fault));
}

// Makes the same calls as a WorkerMachine asks for.
absl::Status SimulatedWorker::Recover(v1::RecoverRequest::Fault fault) {
  v1::RecoverRequest request;
  request.set_offer_id(offer_id_);
  *request.mutable_fault() = std::move(fault);
  while (true) {
    *request.mutable_model() = model_;
    SK_ASSIGN_OR_RETURN(v1::RecoverResponse response, Call(request));
    const v1::Keeping& keeping = response.keeping();
    {
      const absl::MutexLock lock(&mutex_);
      model_.set_generation(keeping.generation());
    }
    SK_ASSIGN_OR_RETURN(const ShardLifecycle::Action action, lifecycle_.Follow(keeping));
    if (action == ShardLifecycle::Action::kRun) return absl::OkStatus();
    if (action == ShardLifecycle::Action::kReport) {
      request.mutable_commit_report()->set_commit_id(ToWire(lifecycle_.seen()));
      continue;
    }
    request.mutable_ready();
    if (action != ShardLifecycle::Action::kFill) continue;
    SK_RETURN_IF_ERROR(TakeDirectory(response).status());
    SK_RETURN_IF_ERROR(Rendezvous(keeping.proposal().holders(0).rank()));
    lifecycle_.Filled(std::make_shared<NoTensors>(), keeping);
    layout_.Swap(response.mutable_keeping()->mutable_proposal());
  }
}

absl::Status SimulatedWorker::Rendezvous(int first_rank) {
  SK_RETURN_IF_ERROR(rank_ == first_rank ? Put("nccl", kNcclIdBytes) : Get("nccl"));
  SK_RETURN_IF_ERROR(Put(absl::StrCat("arenas/", rank_), kSocketNameBytes));
  for (int rank = std::max(first_rank, rank_ - rank_ % kWorkersOnAHost); rank < rank_; ++rank) {
    SK_RETURN_IF_ERROR(Get(absl::StrCat("arenas/", rank)));
  }
  return absl::OkStatus();
}

absl::Status SimulatedWorker::Put(const std::string& key, size_t bytes) {
  v1::PutRendezvousRequest put;
  *put.mutable_model() = model_;
  put.set_key(key);
  put.set_value(std::string(bytes, 'x'));
  return Call(std::move(put)).status();
}

absl::Status SimulatedWorker::Get(const std::string& key) {
  v1::GetRendezvousRequest get;
  *get.mutable_model() = model_;
  get.set_key(key);
  return Call(std::move(get)).status();
}

std::vector<ModelId> SimulatedWorker::HeldModels() {
  const absl::MutexLock lock(&mutex_);
  return held_ ? std::vector{*held_} : std::vector<ModelId>();
}

void SimulatedWorker::OnView(const v1::HeartbeatResponse& view) {
  const absl::MutexLock lock(&mutex_);
  for (const v1::ModelView& model : view.models()) heard_generation_ = model.generation();
}

bool SimulatedWorker::OnDisowned(const absl::Status& reason) {
  Require(reason);
  return true;
}

}  // namespace shardkeep
