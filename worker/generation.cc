#include "worker/generation.h"

#include "common/wire.h"
#include "common/worker_directory.h"
#include "worker/collectives/nccl/nccl_api.h"
#include "worker/collectives/topology.h"

namespace shardkeep {
namespace {

// Some of a model's members, who meet under keys of their own.
class Circle final : public Rendezvous {
 public:
  Circle(Negotiation& negotiation, std::string prefix, std::vector<int> members)
      : negotiation_(negotiation), prefix_(std::move(prefix)), members_(std::move(members)) {}

  absl::Status Put(const std::string& key, const std::string& value) override {
    return negotiation_.Put(prefix_ + key, value);
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    return negotiation_.Get(prefix_ + key);
  }

  Topology TopologyFor(const Surroundings& surroundings, const ShardStore& store,
                       const Interrupt& interrupt) {
    const WorkerOptions& options = surroundings.options;
    const Plan& plan = store.plan();
    const auto self = std::ranges::find(members_, negotiation_.self()) - members_.begin();
    return {.members = Members(),
            .self = static_cast<int>(self),
            .uses_gloo = negotiation_.proposal().transport() == v1::TRANSPORT_GLOO,
            .host = options.host,
            .connect_timeout = options.connect_timeout,
            .collective_timeout = options.timeout,
            .device = surroundings.device,
            .arena = store.arena(),
            .rendezvous = *this,
            .interrupt = interrupt,
            .nccl = options.backend.nccl,
            .slice_floats = plan.slot_bytes() / plan.members() / int64_t{sizeof(float)}};
  }

 private:
  std::vector<Topology::Member> Members() const {
    const v1::Directory& directory = negotiation_.directory();
    const int own = negotiation_.ranks()[negotiation_.self()];
    std::vector<Topology::Member> members;
    members.reserve(members_.size());
    for (const int member : members_) {
      const int peer = negotiation_.ranks()[member];
      const bool willing =
          Allows(directory, own, v1::TRANSPORT_NCCL) ||
          (Allows(directory, own, v1::TRANSPORT_SHM) && Allows(directory, peer, v1::TRANSPORT_SHM));
      members.push_back({peer, willing && directory.hosts(own) == directory.hosts(peer)});
    }
    return members;
  }

  Negotiation& negotiation_;
  const std::string prefix_;
  const std::vector<int> members_;
};

}  // namespace

Generation::Generation(const Negotiation& negotiation, std::shared_ptr<Holding> holding)
    : division_(negotiation.division()),
      everyone_(negotiation.group()),
      group_(everyone_.Only(division_.ShardGroupOf(everyone_.self))),
      holding_(std::move(holding)),
      votes_(std::make_unique<VoteTree>(everyone_)) {
  if (division_.parts() == 1) return;
  part_votes_ = std::make_unique<VoteTree>(everyone_.Only(division_.PartOf(everyone_.self)),
                                           /*within_part=*/true);
}

absl::StatusOr<std::unique_ptr<Generation>> Generation::Connect(const Surroundings& surroundings,
                                                                Negotiation& negotiation,
                                                                std::shared_ptr<Holding> holding,
                                                                const Interrupt& interrupt) {
  std::unique_ptr<Generation> generation(new Generation(negotiation, std::move(holding)));
  SK_RETURN_IF_ERROR(generation->MakeCatalog(negotiation));
  const ShardStore& store = generation->holding_->own->store();
  const std::vector<int> members = generation->division_.ShardGroupOf(negotiation.self());
  Circle shards(negotiation, absl::StrCat("shards/", members.front(), "/"), members);
  const Topology topology = shards.TopologyFor(surroundings, store, interrupt);
  const int lanes = negotiation.spec().broadcast_groups;
  if (topology.nccl && lanes > 1 && !surroundings.options.backend.handoff) OrderLaunches();
  SK_ASSIGN_OR_RETURN(auto communicators, shardkeep::Connect(topology, lanes));
  for (auto& communicator : communicators) {
    generation->lanes_.push_back(
        {std::move(communicator), nullptr, surroundings.device.NewStream()});
  }
  if (store.plan().shard_groups() > 1) {
    const std::vector<int> others = generation->division_.CounterpartsOf(negotiation.self());
    Circle across(negotiation, absl::StrCat("across/", others.front(), "/"), others);
    SK_ASSIGN_OR_RETURN(
        generation->lanes_[0].counterparts,
        Counterparts::Connect(across.TopologyFor(surroundings, store, interrupt), store.plan()));
  }
  SK_RETURN_IF_ERROR(generation->Wire(surroundings, topology,
                                      negotiation.proposal().transport() == v1::TRANSPORT_SHM));
  if (generation->division_.parts() > 1) {
    surroundings.telemetry.pipeline_stage = generation->cell().stage();
  }
  return generation;
}

absl::Status Generation::MakeCatalog(Negotiation& negotiation) {
  const auto key = [](int part) { return absl::StrCat("part/", part); };
  if (division_.parts() > 1 && leads_part()) {
    SK_RETURN_IF_ERROR(
        negotiation.Put(key(cell().part()), ToProto(negotiation.spec()).SerializeAsString()));
  }
  std::vector<Catalog::Part> parts;
  for (const int leader : division_.leaders()) {
    const v1::Cell& other = division_.cell(leader);
    parts.push_back({negotiation.spec().tensors, other.stage(), everyone_.ranks[leader]});
    if (other.part() == cell().part()) continue;
    SK_ASSIGN_OR_RETURN(const std::string bytes, negotiation.Get(key(other.part())));
    v1::ModelSpec proto;
    if (!proto.ParseFromString(bytes)) return absl::InternalError("a part's spec is garbled.");
    ModelSpec spec = FromProto(proto);
    SK_RETURN_IF_ERROR(Validate(spec));
    parts.back().tensors = std::move(spec.tensors);
  }
  SK_ASSIGN_OR_RETURN(catalog_, Catalog::Make(parts));
  return absl::OkStatus();
}

absl::Status Generation::Wire(const Surroundings& surroundings, const Topology& topology,
                              bool over_shm) {
  ShardStore& store = holding_->own->store();
  const StageTimer timer(surroundings.telemetry.timeline, surroundings.options.delays);
  gatherer_ = std::make_unique<Gatherer>(store, group_.self, lanes_, timer);
  SK_ASSIGN_OR_RETURN(reducer_, Reducer::Create(store, surroundings.device, lanes_[0], timer));
  replicator_ = std::make_unique<Replicator>(*holding_, group_, lanes_[0], timer);
  PeerArenas arenas;
  if (store.plan().fetch_slots() > 0) {
    SK_ASSIGN_OR_RETURN(arenas, MapNeighbours(topology));
    gathers_together_ = !over_shm;
  }
  SK_ASSIGN_OR_RETURN(fetcher_,
                      Fetcher::Create(surroundings, store, gate(), group_, std::move(arenas)));
  return absl::OkStatus();
}

Generation::~Generation() {
  if (!fetcher_) return;  // It was never complete, and so has no work.
  Abort();
  gatherer_->Drain().IgnoreError();
}

absl::Status Generation::Poll() const {
  for (const Lane& lane : lanes_) SK_RETURN_IF_ERROR(lane.Poll());
  return absl::OkStatus();
}

void Generation::Abort() {
  for (const Lane& lane : lanes_) lane.communicator->Abort();
  if (lanes_[0].counterparts) lanes_[0].counterparts->Abort();
  votes_->Abort();
  part_votes().Abort();
  replicator_->Abort();
  fetcher_->Hurry();
}

void Generation::Drain() {
  for (Shard* shard : holding_->shards()) shard->Drain();
  gatherer_->Drain().IgnoreError();
}

}  // namespace shardkeep
