#include "worker/step/data_plane.h"

#include "common/sharding/wire.h"
#include "common/sharding/worker_directory.h"
#include "worker/collectives/nccl/nccl_api.h"
#include "worker/collectives/topology.h"

namespace shardkeep {
namespace {

// The rendezvous of some of a model's members, whose keys have a prefix of their own.
class SubgroupRendezvous final : public Rendezvous {
 public:
  SubgroupRendezvous(Negotiation& negotiation, std::string prefix, std::vector<int> members)
      : negotiation_(negotiation), prefix_(std::move(prefix)), members_(std::move(members)) {}

  absl::Status Put(const std::string& key, const std::string& value) override {
    return negotiation_.Put(prefix_ + key, value);
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    return negotiation_.Get(prefix_ + key);
  }

  Topology TopologyFor(const WorkerOptions& options, const Plan& plan, const Interrupt& interrupt) {
    const auto self = std::ranges::find(members_, negotiation_.self()) - members_.begin();
    return {.members = Members(),
            .self = static_cast<int>(self),
            .uses_gloo = negotiation_.proposal().transport() == v1::TRANSPORT_GLOO,
            .host = options.gloo_host,
            .connect_timeout = options.connect_timeout,
            .collective_timeout = options.timeout,
            .device = *options.backend.device,
            .arena = nullptr,
            .rendezvous = *this,
            .interrupt = interrupt,
            .nccl = options.backend.nccl,
            .slice_floats = plan.largest_slice(),
            .token = options.credentials.token};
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

DataPlane::DataPlane(ModelMembers members, Device& device)
    : members_(std::move(members)),
      group_(members_.shard_group()),
      device_(device),
      votes_(members_.everyone()),
      sync_barrier_(members_.part(), /*confirms=*/false),
      confirmations_(members_.part(), /*confirms=*/true),
      confirmer_(/*own_thread=*/device.info().kind != DeviceKind::kCpu) {
  if (members_.division().parts() > 1) part_votes_.emplace(members_.part(), /*within_part=*/true);
}

absl::StatusOr<std::unique_ptr<DataPlane>> DataPlane::Connect(
    const WorkerOptions& options, Telemetry& telemetry, absl::Duration lease,
    Negotiation& negotiation, const Plan& plan, const Obtain& obtain, const Interrupt& interrupt) {
  SK_ASSIGN_OR_RETURN(ModelMembers everyone, ModelMembers::Exchange(negotiation));
  std::unique_ptr<DataPlane> plane(new DataPlane(std::move(everyone), *options.backend.device));
  const Division& division = plane->members_.division();
  const std::vector<int> members = division.ShardGroupOf(negotiation.self());
  SubgroupRendezvous shards(negotiation, absl::StrCat("shards/", members.front(), "/"), members);
  Topology topology = shards.TopologyFor(options, plan, interrupt);
  if (plan.device() == DeviceKind::kCpu) {
    SK_ASSIGN_OR_RETURN(plane->shards_, obtain(nullptr));
    topology.arena = &plane->store().arena();
  }

  const int lanes = negotiation.spec().broadcast_groups;
  if (topology.nccl && lanes > 1 && !options.backend.handoff) OrderLaunches();
  SK_ASSIGN_OR_RETURN(auto communicators, shardkeep::Connect(topology, lanes));
  for (auto& communicator : communicators) {
    plane->lanes_.push_back({std::move(communicator), nullptr, plane->device_.NewStream()});
  }
  Lane& first = plane->lanes_[0];
  if (plan.shard_groups() > 1) {
    const std::vector<int> others = division.SameSliceOwners(negotiation.self());
    SubgroupRendezvous rendezvous(negotiation, absl::StrCat("across/", others.front(), "/"),
                                  others);
    Topology across = rendezvous.TopologyFor(options, plan, interrupt);
    across.sibling = first.communicator.get();
    SK_ASSIGN_OR_RETURN(first.cross_group, CrossGroupAllReduce::Connect(across, plan));
  }
  if (!plane->shards_) {
    SK_ASSIGN_OR_RETURN(plane->shards_, obtain(&first));
  }
  SK_RETURN_IF_ERROR(plane->Wire(options, telemetry.timeline, lease, topology,
                                 negotiation.proposal().transport() == v1::TRANSPORT_SHM));
  if (division.parts() > 1) telemetry.pipeline_stage = plane->members_.cell().stage();
  return plane;
}

absl::Status DataPlane::Wire(const WorkerOptions& options, Timeline& timeline, absl::Duration lease,
                             Topology topology, bool over_shm) {
  const StageTimer timer(timeline, options.delays);
  gatherer_ = std::make_unique<Gatherer>(*shards_->own, group_.self, lanes_, timer);
  // A CPU's sums are in the members' order, whatever their hosts.
  std::vector<int> hosts;
  hosts.reserve(topology.members.size());
  for (const Topology::Member& member : topology.members)
    hosts.push_back(on_gpu() ? member.host : 0);
  SK_ASSIGN_OR_RETURN(reducer_, Reducer::Create(store(), device_, hosts, lanes_[0], timer));
  replicator_ =
      std::make_unique<Replicator>(*shards_, group_, lanes_[0], reducer_->scratch(), timer);
  replicator_->WarmUp();
  SK_RETURN_IF_ERROR(gatherer_->Drain());

  PeerArenas arenas;
  if (plan().fetch_slots() > 0) {
    topology.arena = store().shards();
    SK_ASSIGN_OR_RETURN(arenas, MapNeighbours(topology));
    gathers_together_ = !over_shm;
  }
  if (on_gpu() && plan().fetch_slots() > 0) {
    SK_ASSIGN_OR_RETURN(spare_, device_.Allocate(plan().fetch_slot_bytes()));
  }
  SK_ASSIGN_OR_RETURN(
      fetcher_, Fetcher::Create(options, timeline, lease, shard(), group_, std::move(arenas)));
  return absl::OkStatus();
}

DataPlane::~DataPlane() {
  if (!fetcher_) return;  // It was never complete, and so has no work.
  Abort();
  gatherer_->Drain().IgnoreError();
}

absl::StatusOr<std::byte*> DataPlane::SpareBucket(int bucket) {
  if (!on_gpu()) return store().FetchSlot(plan().fetch_slots(), bucket).data();
  if (const int64_t bytes = plan().buckets()[bucket].weight_bytes();
      !spare_ || std::ssize(spare_->bytes()) < bytes) {
    lanes_[0].stream->Drain();
    spare_ = nullptr;
    SK_ASSIGN_OR_RETURN(spare_, device_.Allocate(bytes));
  }
  return spare_->as<std::byte>();
}

void DataPlane::DropSpareBucket() {
  if (plan().fetch_slots() == 0) spare_ = nullptr;
}

absl::StatusOr<v1::Decision> DataPlane::VoteAmongAll(v1::Ballot ballot) {
  SK_RETURN_IF_ERROR(gatherer_->Drain());
  Span unused;
  return votes_.Vote(std::move(ballot), unused);
}

absl::StatusOr<v1::Decision> DataPlane::VoteInPart(v1::Ballot ballot) {
  SK_RETURN_IF_ERROR(gatherer_->Drain());
  Span unused;
  return part_votes().Vote(std::move(ballot), unused);
}

absl::Status DataPlane::AgreeInPart(v1::Ballot ballot) {
  SK_ASSIGN_OR_RETURN(const v1::Decision decision, VoteInPart(std::move(ballot)));
  return decision.has_refusal() ? FromProto(decision.refusal()) : absl::OkStatus();
}

absl::Status DataPlane::AwaitCollectives() {
  return on_gpu() ? AgreeInPart({}) : gatherer_->Drain();
}

void DataPlane::Confirm(Completion done) {
  Stream& first = *lanes_[0].stream;
  for (const Lane& lane : std::span(lanes_).subspan(1)) first.Wait(lane.stream->Record());
  confirmer_.RunOnHost([this, end = first.Record(), done = std::move(done)] {
    for (Backoff backoff; !end->Reached();) backoff.Pause();  // Collectives have deadlines.
    const absl::Status status = Poll();
    done(status.ok() ? confirmations_.Await({}).status() : status);
  });
}

absl::Status DataPlane::Poll() const {
  for (const Lane& lane : lanes_) SK_RETURN_IF_ERROR(lane.Poll());
  return absl::OkStatus();
}

void DataPlane::Abort() {
  for (const Lane& lane : lanes_) lane.communicator->Abort();
  if (lanes_[0].cross_group) lanes_[0].cross_group->Abort();
  votes_.Abort();
  part_votes().Abort();
  sync_barrier_.Abort();
  confirmations_.Abort();
  replicator_->Abort();
  fetcher_->StopRetrying();
}

void DataPlane::Drain() {
  for (Shard* shard : shards_->shards()) shard->Drain();
  gatherer_->Drain().IgnoreError();
  AwaitConfirmations();
}

}  // namespace shardkeep
