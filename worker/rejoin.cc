#include "worker/rejoin.h"

#include "common/layout.h"
#include "common/limits.h"
#include "common/logging.h"
#include "common/wire.h"
#include "common/worker_directory.h"
#include "worker/layout_source.h"
#include "worker/state_mover.h"

namespace shardkeep {
namespace {

using Role = ShardStore::Role;

// Makes an empty shard of the next layout, with the tracked state of the old layout's `donor`.
absl::StatusOr<std::shared_ptr<Shard>> NewShard(const Surroundings& surroundings, const Plan& plan,
                                                int member, Role role, const SharedArena& arena,
                                                LayoutSource& source, std::optional<int> donor) {
  SK_ASSIGN_OR_RETURN(auto shard, Shard::Create(plan, member, role, surroundings, arena));
  ShardStore& store = shard->store();
  if (role == Role::kOwner) {
    SK_RETURN_IF_ERROR(shard->GoPrivate());
    surroundings.device.Commit(store.ArenaBytes(0, plan.weights_bytes()));
    if (store.shards() != nullptr) surroundings.device.Commit(store.shards()->bytes());
  }
  SK_RETURN_IF_ERROR(source.Recall(donor.value_or(0), store));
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

Rejoin::Rejoin(const Surroundings& surroundings, Estate& estate, Host& host, ModelId model,
               Ticket ticket)
    : surroundings_(surroundings), estate_(estate), host_(host) {
  request_.mutable_model()->set_id(ToWire(model));
  request_.set_ticket(ToWire(ticket));
  request_.set_wants_directory(true);
}

absl::StatusOr<v1::Keeping> Rejoin::Run(uint64_t generation,
                                        std::optional<v1::RecoverRequest::Fault> fault) {
  request_.mutable_model()->set_generation(generation);
  ReportStanding();
  if (fault) *request_.mutable_fault() = *std::move(fault);
  absl::Status misfit;
  while (true) {
    SK_ASSIGN_OR_RETURN(v1::RecoverResponse response, Ask());
    SK_RETURN_IF_ERROR(misfit);
    const v1::Keeping& keeping = response.keeping();
    // Peers know of the fault by now, and will not take a closed connection for another.
    if (keeping.generation() != request_.model().generation()) host_.NextTerm(0);
    request_.mutable_model()->set_generation(keeping.generation());
    const bool held = estate_.holding() != nullptr;
    SK_ASSIGN_OR_RETURN(const Custody::Duty duty, estate_.custody.Follow(keeping));
    const std::shared_ptr<Holding> holding = estate_.holding();
    if (held && !holding) host_.OnDismissed();
    if (duty == Custody::Duty::kRun) return keeping;
    if (duty == Custody::Duty::kReport) {
      ReportStanding();
      continue;
    }
    if (holding) {
      SK_RETURN_IF_ERROR(surroundings_.device.Poll());
      holding->Open(keeping.generation());
    }
    request_.mutable_ready();
    const absl::Status moved = duty == Custody::Duty::kFill ? Move(response) : absl::OkStatus();
    if (moved.ok()) continue;
    request_.mutable_fault()->set_cause(ToProto(moved).message());
    if (absl::IsResourceExhausted(moved) &&
        !PlaceOf(keeping.layout(), surroundings_.options.rank)) {
      misfit = WithContext("this member cannot join", moved);
    }
  }
}

void Rejoin::ReportStanding() {
  v1::RecoverRequest::Standing& standing = *request_.mutable_standing();
  standing.set_version(estate_.custody.seen());
  standing.set_saved_steps(estate_.saver.saved_steps());
}

absl::StatusOr<v1::RecoverResponse> Rejoin::Ask() {
  const Deadline deadline(surroundings_.options.timeout);
  while (true) {
    const bool joins = host_.HasTrainer();
    if (request_.has_standing()) request_.mutable_standing()->set_joins(joins);
    const auto check = [&] {
      SK_RETURN_IF_ERROR(host_.Check());
      return host_.HasTrainer() == joins ? absl::OkStatus() : Unavailable();
    };
    auto response = surroundings_.membership.Call(request_, surroundings_.options.timeout, check);
    SK_RETURN_IF_ERROR(host_.Check());
    const absl::Status& status = response.status();
    // A spare may wait for any time, and so may the coordinator be away.
    const bool spare = !joins && !estate_.holding();
    if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) return response;
    if (deadline.passed() && !spare) return Aborted(status.message());
    if (host_.HasTrainer() == joins) absl::SleepFor(absl::Milliseconds(100));
  }
}

absl::Status Rejoin::Move(v1::RecoverResponse& response) {
  SK_ASSIGN_OR_RETURN(v1::Directory directory, TakeDirectory(response));
  const std::shared_ptr<Term> term = host_.NextTerm(response.keeping().generation());
  const int rank = surroundings_.options.rank;
  const v1::Layout from = ShardLayoutOf(response.keeping().layout(), response.cells(), rank);
  const v1::Layout to = ShardLayoutOf(response.keeping().proposal(), response.cells(), rank);
  SK_ASSIGN_OR_RETURN(const Plan plan, Plan::Make(estate_.spec, to.holders_size()));
  const std::string cannot = absl::StrCat("rank ", rank, " cannot take its shards");
  surroundings_.device.ReleaseStaging();  // A new twin needs the room that a checkpoint has left.
  SK_RETURN_IF_ERROR(WithContext(cannot, MakeRoom(from, to, plan)));

  const PeerGroup holders = GroupOf(from, response.keeping(), directory, surroundings_.options);
  std::shared_ptr<Holding> holding;
  const auto fill = [&](Lane* lane) -> absl::StatusOr<std::shared_ptr<Holding>> {
    const auto filled = Fill(from, to, plan, holders, *term, lane);
    SK_RETURN_IF_ERROR(WithContext(cannot, filled.status()));
    (*filled)->Open(term->number);
    return holding = *filled;
  };
  Negotiation negotiation(surroundings_, Ticket{request_.ticket()}, [&] { return term->halted(); });
  negotiation.Adopt(estate_.spec, response, std::move(directory));
  WarnOfSharedDomain(
      negotiation.directory(),
      negotiation.group().Only(negotiation.division().ShardGroupOf(negotiation.self())));
  SK_ASSIGN_OR_RETURN(auto generation,
                      Generation::Connect(surroundings_, negotiation, plan, fill, term->interrupt));
  SK_RETURN_IF_ERROR(term->Install(std::move(generation)));
  estate_.custody.Filled(holding, response.keeping());
  return absl::OkStatus();
}

// The old shard must last until the new layout is stored, but on a GPU it need not last there.
absl::Status Rejoin::MakeRoom(const v1::Layout& from, const v1::Layout& to,
                              const Plan& plan) const {
  const std::shared_ptr<Holding> old = estate_.holding();
  const int place = PlaceOf(to, surroundings_.options.rank).value_or(0);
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
  return surroundings_.device.MakeRoom(needed) >= needed ? absl::OkStatus()
                                                         : old->own->gate().Evacuate();
}

absl::StatusOr<std::shared_ptr<Holding>> Rejoin::Fill(const v1::Layout& from, const v1::Layout& to,
                                                      const Plan& plan, const PeerGroup& holders,
                                                      Term& term, Lane* lane) const {
  const std::shared_ptr<Holding> old = estate_.holding();
  SK_ASSIGN_OR_RETURN(const Plan old_plan, Plan::Make(estate_.spec, from.holders_size()));
  LayoutSource source(old_plan, holders, ShardGate::FirstVersionOf(term.number), old.get(),
                      term.peers, surroundings_.membership.lease());
  const int place = PlaceOf(to, surroundings_.options.rank).value_or(0);
  const auto obtain = [&](int member, Role role) -> absl::StatusOr<std::shared_ptr<Shard>> {
    if (old && !StateMover::IsNew(from, to, place, role)) {
      if (role == Role::kTwin) return old->ward;
      if (!old->own->store().on_host()) return old->own;
    }
    return NewShard(surroundings_, plan, member, role,
                    old ? old->own->store().shared() : SharedArena(), source,
                    PlaceOf(from, to.holders(member).rank()));
  };
  SK_ASSIGN_OR_RETURN(auto own, obtain(place, Role::kOwner));
  std::shared_ptr<Shard> ward;
  if (to.holders(place).has_ward()) {
    SK_ASSIGN_OR_RETURN(ward, obtain(to.holders(place).ward(), Role::kTwin));
  }
  auto holding = std::make_shared<Holding>(std::move(own), std::move(ward));
  SK_RETURN_IF_ERROR(
      StateMover({old_plan, from, old.get()}, {plan, to, holding.get()}, place, source)
          .Run(surroundings_.device, lane));
  return holding;
}

absl::StatusOr<ModelSpec> RecallSpec(const Surroundings& surroundings, ModelId model,
                                     const std::function<absl::Status()>& check) {
  v1::RecallRequest request;
  request.set_job(surroundings.options.job);
  request.set_model_id(ToWire(model));
  PeerClient peers(surroundings.options.credentials);
  for (const Deadline deadline(surroundings.options.timeout); !deadline.passed();
       absl::SleepFor(absl::Milliseconds(100))) {
    SK_RETURN_IF_ERROR(check());
    const v1::Job job = surroundings.membership.FetchJob().value_or(v1::Job());
    const v1::Layout layout =
        ShardLayoutOf(job.keeping().layout(), CellsOfKeptModel(job), surroundings.options.rank);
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
