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

  Topology TopologyFor(const Surroundings& surroundings, const Plan& plan,
                       const Interrupt& interrupt) {
    const WorkerOptions& options = surroundings.options;
    const auto self = std::ranges::find(members_, negotiation_.self()) - members_.begin();
    return {.members = Members(),
            .self = static_cast<int>(self),
            .uses_gloo = negotiation_.proposal().transport() == v1::TRANSPORT_GLOO,
            .host = options.host,
            .connect_timeout = options.connect_timeout,
            .collective_timeout = options.timeout,
            .device = surroundings.device,
            .arena = nullptr,
            .rendezvous = *this,
            .interrupt = interrupt,
            .nccl = options.backend.nccl,
            .slice_floats = plan.largest_slice()};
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
      members.push_back(
          {peer, willing && directory.hosts(own) == directory.hosts(peer), directory.hosts(peer)});
    }
    return members;
  }

  Negotiation& negotiation_;
  const std::string prefix_;
  const std::vector<int> members_;
};

}  // namespace

Generation::Generation(const Negotiation& negotiation, Device& device)
    : division_(negotiation.division()),
      everyone_(negotiation.group()),
      group_(everyone_.Only(division_.ShardGroupOf(everyone_.self))),
      device_(device),
      votes_(std::make_unique<VoteTree>(everyone_)),
      meetings_(everyone_.Only(division_.PartOf(everyone_.self)), /*confirms=*/false),
      confirmations_(everyone_.Only(division_.PartOf(everyone_.self)), /*confirms=*/true),
      confirmer_(/*own_thread=*/device.info().kind != DeviceKind::kCpu) {
  const auto host_of = [&](int rank) { return negotiation.directory().hosts(rank); };
  members_on_host_ = static_cast<int>(
      std::ranges::count(everyone_.ranks, host_of(everyone_.ranks[everyone_.self]), host_of));
  if (division_.parts() == 1) return;
  part_votes_ = std::make_unique<VoteTree>(everyone_.Only(division_.PartOf(everyone_.self)),
                                           /*within_part=*/true);
}

absl::StatusOr<std::unique_ptr<Generation>> Generation::Connect(const Surroundings& surroundings,
                                                                Negotiation& negotiation,
                                                                const Plan& plan,
                                                                const Obtain& obtain,
                                                                const Interrupt& interrupt) {
  std::unique_ptr<Generation> generation(new Generation(negotiation, surroundings.device));
  const std::vector<int> members = generation->division_.ShardGroupOf(negotiation.self());
  Circle shards(negotiation, absl::StrCat("shards/", members.front(), "/"), members);
  Topology topology = shards.TopologyFor(surroundings, plan, interrupt);
  if (plan.device() == DeviceKind::kCpu) {
    SK_ASSIGN_OR_RETURN(generation->holding_, obtain(nullptr));
    topology.arena = &generation->holding_->own->store().arena();
  }
  SK_RETURN_IF_ERROR(generation->MakeCatalog(negotiation));
  const int lanes = negotiation.spec().broadcast_groups;
  if (topology.nccl && lanes > 1 && !surroundings.options.backend.handoff) OrderLaunches();
  SK_ASSIGN_OR_RETURN(auto communicators, shardkeep::Connect(topology, lanes));
  for (auto& communicator : communicators) {
    generation->lanes_.push_back(
        {std::move(communicator), nullptr, surroundings.device.NewStream()});
  }
  Lane& first = generation->lanes_[0];
  if (plan.shard_groups() > 1) {
    const std::vector<int> others = generation->division_.CounterpartsOf(negotiation.self());
    Circle circle(negotiation, absl::StrCat("across/", others.front(), "/"), others);
    Topology across = circle.TopologyFor(surroundings, plan, interrupt);
    across.sibling = first.communicator.get();
    SK_ASSIGN_OR_RETURN(first.counterparts, Counterparts::Connect(across, plan));
  }
  if (!generation->holding_) {
    SK_ASSIGN_OR_RETURN(generation->holding_, obtain(&first));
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

absl::Status Generation::Wire(const Surroundings& surroundings, Topology topology, bool over_shm) {
  ShardStore& store = holding_->own->store();
  const bool on_gpu = store.plan().device() != DeviceKind::kCpu;
  const StageTimer timer(surroundings.telemetry.timeline, surroundings.options.delays);
  gatherer_ = std::make_unique<Gatherer>(*holding_->own, group_.self, lanes_, timer);
  // A CPU's sums are in the members' order, whatever their hosts.
  std::vector<int> hosts;
  hosts.reserve(topology.members.size());
  for (const Topology::Member& member : topology.members) hosts.push_back(on_gpu ? member.host : 0);
  SK_ASSIGN_OR_RETURN(reducer_, Reducer::Create(store, device_, hosts, lanes_[0], timer));
  replicator_ =
      std::make_unique<Replicator>(*holding_, group_, lanes_[0], reducer_->scratch(), timer);
  replicator_->WarmUp();
  SK_RETURN_IF_ERROR(gatherer_->Drain());

  PeerArenas arenas;
  if (store.plan().fetch_slots() > 0) {
    topology.arena = store.shards();
    SK_ASSIGN_OR_RETURN(arenas, MapNeighbours(topology));
    gathers_together_ = !over_shm;
  }
  if (on_gpu && store.plan().fetch_slots() > 0) {
    SK_ASSIGN_OR_RETURN(spare_, device_.Allocate(store.plan().fetch_slot_bytes()));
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

absl::StatusOr<std::byte*> Generation::SpareBucket(int bucket) {
  const ShardStore& store = holding_->own->store();
  const Plan& plan = store.plan();
  if (plan.device() == DeviceKind::kCpu) return store.FetchSlot(plan.fetch_slots(), bucket).data();
  if (const int64_t bytes = plan.buckets()[bucket].weight_bytes();
      !spare_ || std::ssize(spare_->bytes()) < bytes) {
    lanes_[0].stream->Drain();
    spare_ = nullptr;
    SK_ASSIGN_OR_RETURN(spare_, device_.Allocate(bytes));
  }
  return spare_->as<std::byte>();
}

void Generation::DropSpareBucket() {
  if (holding_->own->store().plan().fetch_slots() == 0) spare_ = nullptr;
}

void Generation::Confirm(Completion done) {
  Stream& first = *lanes_[0].stream;
  for (const Lane& lane : std::span(lanes_).subspan(1)) first.Wait(lane.stream->Record());
  confirmer_.RunOnHost([this, end = first.Record(), done = std::move(done)] {
    for (Backoff backoff; !end->Reached();) backoff.Pause();  // Collectives have deadlines.
    const absl::Status status = Poll();
    done(status.ok() ? confirmations_.Await({}).status() : status);
  });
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
  meetings_.Abort();
  confirmations_.Abort();
  replicator_->Abort();
  fetcher_->Hurry();
}

void Generation::Drain() {
  for (Shard* shard : holding_->shards()) shard->Drain();
  gatherer_->Drain().IgnoreError();
  AwaitConfirmations();
}

}  // namespace shardkeep
