#include "worker/service/shard_fetch.h"

#include "common/base/logging.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/sharding/worker_directory.h"
#include "worker/peers/layout_source.h"
#include "worker/peers/state_mover.h"

namespace shardkeep {
namespace {

using Role = ShardStore::Role;

// Makes an empty shard of the next layout, with the tracked state of the old layout's `donor`.
absl::StatusOr<std::shared_ptr<Shard>> NewShard(const WorkerOptions& options, Telemetry& telemetry,
                                                const Plan& plan, int member, Role role,
                                                const SharedArena& arena, LayoutSource& source,
                                                std::optional<int> donor) {
  SK_ASSIGN_OR_RETURN(auto shard, Shard::Create(plan, member, role, options, telemetry, arena));
  ShardStore& store = shard->store();
  if (role == Role::kOwner) {
    SK_RETURN_IF_ERROR(shard->UsePrivateWeights());
    options.backend.device->Commit(store.ArenaBytes(0, plan.weights_bytes()));
    if (store.shards() != nullptr) options.backend.device->Commit(store.shards()->bytes());
  }
  SK_RETURN_IF_ERROR(source.ReadMetadata(donor.value_or(0), store));
  store.progress().borrowed = !donor;
  return shard;
}

void WarnOfSharedDomain(const v1::Directory& directory, const PeerGroup& group) {
  const auto domain = [&](int member) { return directory.failure_domains(group.ranks[member]); };
  const int twin = group.twins[group.self];
  for (int other = 0; other < std::ssize(group.ranks) && twin >= 0; ++other) {
    if (domain(twin) != domain(group.self) || domain(other) == domain(twin)) continue;
    return LogWarning(
        "this worker's twin is in its own failure domain, which has most of the members. ",
        "Spread them evenly to survive its loss.");
  }
}

Cells CellsOfKeptModel(const v1::Job& job) {
  if (!job.has_keeping()) return {};
  const auto& models = job.groups(0).models();
  const auto kept = std::ranges::find(models, job.keeping().model_id(), &v1::Model::id);
  return kept == models.end() ? Cells() : kept->cells();
}

}  // namespace

absl::StatusOr<std::shared_ptr<ShardSet>> ShardFetch::Run(v1::RecoverResponse response,
                                                          OfferId offer_id,
                                                          GenerationScope& scope) {
  SK_RETURN_IF_ERROR(device_.Poll());
  SK_ASSIGN_OR_RETURN(v1::Directory directory, TakeDirectory(response));
  const int rank = options_.rank;
  const v1::Layout from = ShardLayoutOf(response.keeping().layout(), response.cells(), rank);
  const v1::Layout to = ShardLayoutOf(response.keeping().proposal(), response.cells(), rank);
  SK_ASSIGN_OR_RETURN(const Plan plan, Plan::Make(model_.spec, to.holders_size()));
  const std::string cannot = absl::StrCat("rank ", rank, " cannot take its shards");
  device_.ReleaseStaging();  // A new twin needs the pinned memory that checkpoints cached.
  SK_RETURN_IF_ERROR(WithContext(cannot, MakeRoom(from, to, plan)));

  const PeerGroup holders = GroupOf(from, response.keeping(), directory, options_);
  std::shared_ptr<ShardSet> shards;
  const auto fill = [&](Lane* lane) -> absl::StatusOr<std::shared_ptr<ShardSet>> {
    const auto filled = Fill(from, to, plan, holders, scope, lane);
    SK_RETURN_IF_ERROR(WithContext(cannot, filled.status()));
    (*filled)->Open(scope.number);
    return shards = *filled;
  };
  Negotiation negotiation(options_, membership_, offer_id, [&] { return scope.halted(); });
  negotiation.Adopt(model_.spec, response, std::move(directory));
  WarnOfSharedDomain(
      negotiation.directory(),
      negotiation.group().Only(negotiation.division().ShardGroupOf(negotiation.self())));
  SK_ASSIGN_OR_RETURN(auto plane, DataPlane::Connect(options_, telemetry_, membership_.lease(),
                                                     negotiation, plan, fill, scope.interrupt));
  SK_RETURN_IF_ERROR(scope.Install(std::move(plane)));
  model_.Describe(*shards, scope.data_plane()->members());
  return shards;
}

// The old shard must last until the new layout is stored, but a full GPU can move it to the host.
absl::Status ShardFetch::MakeRoom(const v1::Layout& from, const v1::Layout& to,
                                  const Plan& plan) const {
  const std::shared_ptr<ShardSet> old = model_.shards();
  const int place = PlaceOf(to, options_.rank).value_or(0);
  if (plan.device() == DeviceKind::kCpu || !old || old->own->store().on_host() ||
      !StateMover::IsNew(from, to, place, Role::kOwner)) {
    return absl::OkStatus();
  }
  ShardStore& store = old->own->store();
  int moments = 0;
  for (int tensor = 0; tensor < plan.tensors(); ++tensor) {
    moments = std::max(moments, store.tensor(tensor).past.history.moments);
  }
  constexpr int64_t kForNccl = int64_t{1} << 30;
  const int64_t needed = FootprintOf(plan, {moments, /*kept=*/true}).device_total() + kForNccl -
                         (ShardStore::Fits(plan, store.shared()) ? plan.arena_capacity() : 0);
  return device_.MakeRoom(needed) >= needed ? absl::OkStatus() : old->own->Evacuate();
}

absl::StatusOr<std::shared_ptr<ShardSet>> ShardFetch::Fill(const v1::Layout& from,
                                                           const v1::Layout& to, const Plan& plan,
                                                           const PeerGroup& holders,
                                                           GenerationScope& scope,
                                                           Lane* lane) const {
  const std::shared_ptr<ShardSet> old = model_.shards();
  SK_ASSIGN_OR_RETURN(const Plan old_plan, Plan::Make(model_.spec, from.holders_size()));
  LayoutSource source(old_plan, holders, VersionedReader::FirstVersionOf(scope.number), old.get(),
                      scope.peers, membership_.lease());
  const int place = PlaceOf(to, options_.rank).value_or(0);
  const auto obtain = [&](int member, Role role) -> absl::StatusOr<std::shared_ptr<Shard>> {
    if (old && !StateMover::IsNew(from, to, place, role)) {
      if (role == Role::kTwin) return old->twin_shard;
      if (!old->own->store().on_host()) return old->own;
    }
    return NewShard(options_, telemetry_, plan, member, role,
                    old ? old->own->store().shared() : SharedArena(), source,
                    PlaceOf(from, to.holders(member).rank()));
  };
  SK_ASSIGN_OR_RETURN(auto own, obtain(place, Role::kOwner));
  std::shared_ptr<Shard> twin_shard;
  if (to.holders(place).has_twin_of()) {
    SK_ASSIGN_OR_RETURN(twin_shard, obtain(to.holders(place).twin_of(), Role::kTwin));
  }
  auto shards = std::make_shared<ShardSet>(std::move(own), std::move(twin_shard));
  SK_RETURN_IF_ERROR(
      StateMover({old_plan, from, old.get()}, {plan, to, shards.get()}, place, source)
          .Run(device_, lane));
  return shards;
}

absl::StatusOr<ModelSpec> FetchSpec(const WorkerOptions& options, const Membership& membership,
                                    ModelId model, const std::function<absl::Status()>& check) {
  v1::ReadMetadataRequest request;
  request.set_job(options.job);
  request.set_model_id(ToWire(model));
  PeerClient peers(options.credentials);
  for (const Deadline deadline(options.timeout); !deadline.passed();
       absl::SleepFor(absl::Milliseconds(100))) {
    SK_RETURN_IF_ERROR(check());
    const v1::Job job = membership.FetchJob().value_or(v1::Job());
    const v1::Layout layout =
        ShardLayoutOf(job.keeping().layout(), CellsOfKeptModel(job), options.rank);
    for (const v1::Layout::Holder& holder : layout.holders()) {
      const v1::Member& member = job.members(holder.rank());
      if (!HasWorker(member) || member.incarnation() != holder.incarnation()) continue;
      const auto response = peers.Call(member.worker().peer_address(), request, absl::Seconds(2));
      if (response.ok()) return FromProto(response->spec());
    }
  }
  return Unavailable("cannot reach any worker of the job. Check the network, and --host.");
}

}  // namespace shardkeep
