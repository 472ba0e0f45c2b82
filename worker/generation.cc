#include "worker/generation.h"

#include "common/wire.h"
#include "worker/collectives/nccl/nccl_api.h"
#include "worker/collectives/topology.h"

namespace shardkeep {
namespace {

std::vector<Topology::Member> MembersOf(const Negotiation& negotiation) {
  const auto& workers = negotiation.proposal().workers();
  const v1::WorkerInfo& own = workers[negotiation.self()];
  std::vector<Topology::Member> members;
  members.reserve(workers.size());
  for (int member = 0; member < workers.size(); ++member) {
    const v1::WorkerInfo& peer = workers[member];
    const bool willing = Allows(own, v1::TRANSPORT_NCCL) ||
                         (Allows(own, v1::TRANSPORT_SHM) && Allows(peer, v1::TRANSPORT_SHM));
    members.push_back({negotiation.ranks()[member], willing && own.host_id() == peer.host_id()});
  }
  return members;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Generation>> Generation::Connect(const Surroundings& surroundings,
                                                                Negotiation& negotiation,
                                                                std::shared_ptr<Holding> holding,
                                                                const Interrupt& interrupt) {
  const WorkerOptions& options = surroundings.options;
  Device& device = surroundings.device;
  ShardStore& store = holding->own->store();
  const Topology topology{
      .members = MembersOf(negotiation),
      .self = negotiation.self(),
      .uses_gloo = negotiation.proposal().transport() == v1::TRANSPORT_GLOO,
      .host = options.host,
      .connect_timeout = options.connect_timeout,
      .collective_timeout = options.timeout,
      .device = device,
      .arena = store.arena(),
      .rendezvous = negotiation,
      .interrupt = interrupt,
      .nccl = options.backend.nccl,
      .slice_floats = store.plan().slot_bytes() / store.plan().members() / int64_t{sizeof(float)}};
  if (topology.nccl && negotiation.spec().broadcast_groups > 1 && !options.backend.handoff) {
    OrderLaunches();
  }
  SK_ASSIGN_OR_RETURN(auto communicators,
                      shardkeep::Connect(topology, negotiation.spec().broadcast_groups));

  std::unique_ptr<Generation> generation(new Generation(negotiation.group(), std::move(holding)));
  const PeerGroup& group = generation->group_;
  std::vector<Lane>& lanes = generation->lanes_;
  for (auto& communicator : communicators) {
    lanes.push_back({std::move(communicator), device.NewStream()});
  }
  const StageTimer timer(surroundings.telemetry.timeline, options.delays);
  generation->gatherer_ = std::make_unique<Gatherer>(store, negotiation.self(), lanes, timer);
  generation->votes_ = std::make_unique<VoteTree>(group);
  SK_ASSIGN_OR_RETURN(generation->reducer_, Reducer::Create(store, device, lanes[0], timer));
  generation->replicator_ =
      std::make_unique<Replicator>(generation->holding(), group, lanes[0], timer);
  PeerArenas arenas;
  if (store.plan().fetch_slots() > 0) {
    SK_ASSIGN_OR_RETURN(arenas, MapNeighbours(topology));
    generation->gathers_together_ = negotiation.proposal().transport() != v1::TRANSPORT_SHM;
  }
  SK_ASSIGN_OR_RETURN(generation->fetcher_, Fetcher::Create(surroundings, store, generation->gate(),
                                                            group, std::move(arenas)));
  return generation;
}

Generation::~Generation() {
  if (!fetcher_) return;  // It was never complete, and so has no work.
  Abort();
  gatherer_->Drain().IgnoreError();
}

absl::Status Generation::Poll() const {
  for (const Lane& lane : lanes_) SK_RETURN_IF_ERROR(lane.communicator->Poll());
  return absl::OkStatus();
}

void Generation::Abort() {
  for (const Lane& lane : lanes_) lane.communicator->Abort();
  votes_->Abort();
  replicator_->Abort();
  fetcher_->Hurry();
}

void Generation::Drain() {
  for (Shard* shard : holding_->shards()) shard->Drain();
  gatherer_->Drain().IgnoreError();
}

}  // namespace shardkeep
