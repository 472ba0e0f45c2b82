#include "common/sharding/layout.h"
#include "tests/simulation/world.h"
#include "tests/support/expect.h"

namespace shardkeep::simulation {

bool Shards::Ready() const { return std::ranges::all_of(copies, &Copy::prepared); }

absl::Status Shards::Apply() {
  for (Copy& copy : copies) {
    copy.applied.push_back(copy.gradient);
    copy.prepared = false;
    world.Report(copy.applied);
  }
  return absl::OkStatus();
}

void Shards::Drop() {
  for (Copy& copy : copies) copy = {copy.member, copy.applied};
}

Process::Process(World& world, int own_rank, uint64_t incarnation)
    : rank(own_rank), world_(world), incarnation_(incarnation), lifecycle_(own_rank) {
  *request_.mutable_caller() = caller();
  request_.mutable_model()->set_id(world.state->record().keeping().model_id());
  request_.set_offer_id(incarnation);
  request_.mutable_commit_report()->set_joins(true);
}

v1::Caller Process::caller() const {
  v1::Caller caller;
  caller.set_job("job");
  caller.set_rank(rank);
  caller.set_incarnation(incarnation_);
  return caller;
}

void Process::Begin(const v1::ModelRef& model, int members) {
  auto shards = std::make_shared<Shards>(world_);
  shards->members = members;
  shards->copies = {{rank}};
  lifecycle_.Begin(shards, model.generation());
  *request_.mutable_model() = model;
  request_.mutable_fault()->set_planned(true);
  v1::RecoveryPolicy& policy = *request_.mutable_fault()->mutable_policy();
  policy.set_replicas(1);
  policy.set_elastic(true);
  policy.set_max_restarts(100);
  policy.set_min_members(world_.fan_out == 1 ? 2 : 0);
}

void Process::Act() {
  if (running_) return Step();
  if (to_fill_) return Fill();
  if (!asking_) Ask();
}

void Process::Heartbeat() {
  v1::HeartbeatRequest request;
  *request.mutable_caller() = caller();
  const auto response = world_.state->Apply(request);
  evicted = evicted || !response.ok();
  if (response.ok() && response->job().generation() > layout_.generation()) Halt();
}

void Process::Halt(bool planned) {
  if (!std::exchange(running_, false)) return;
  lifecycle_.EndGeneration(committer_->StopAccepting());
  request_.mutable_fault()->set_planned(planned);
}

const Copy* Process::Find(int members, int member, uint64_t generation) const {
  if (settled_in_ != generation) return nullptr;
  for (const auto& state : lifecycle_.Held()) {
    const auto& held = static_cast<const Shards&>(*state);
    const auto copy = std::ranges::find(held.copies, member, &Copy::member);
    if (held.members == members && copy != held.copies.end()) return &*copy;
  }
  throw std::runtime_error("a holder lacks its shard");
}

// ---- Steps

void Process::SendTo(int place, const Handler& handler) {
  const std::shared_ptr<Process> to = world_.At(layout_.holders(place));
  world_.Post(to, [to, handler] { handler(*to); });
}

std::vector<int> Process::Children() const {
  std::vector<int> places;
  for (int child = place_ * world_.fan_out + 1;
       child <= (place_ + 1) * world_.fan_out && child < layout_.holders_size(); ++child) {
    places.push_back(child);
  }
  return places;
}

void Process::Step() {
  auto& copies = static_cast<Shards&>(*lifecycle_.current()).copies;
  if (stage_ == Stage::kIdle) {
    if (!world_.wants_steps()) return;
    gradient_ = (layout_.generation() << 16) + copies.front().applied.size();
    copies.front().gradient = gradient_;
    copies.front().prepared = true;
    SendTo(*TwinOf(layout_, place_),
           [sent = gradient_](Process& twin) { twin.replicated_[sent] = true; });
    stage_ = Stage::kPrepared;
  } else if (stage_ == Stage::kPrepared) {
    if (replicated_[gradient_]) {
      copies.back().gradient = gradient_;
      copies.back().prepared = true;
    }
    const absl::StatusOr<CommitId> commit = lifecycle_.NextCommit();
    if (!commit.ok()) return;
    v1::Ballot ballot;
    ballot.set_commit_id(ToWire(*commit));
    committer_->Cast(std::move(ballot));
    stage_ = Stage::kCast;
  } else if (stage_ == Stage::kCast && committer_->Missing().empty()) {
    stage_ = Stage::kSent;
    Vote();
  }
}

void Process::Vote() {
  const v1::Ballot merged = committer_->Merge();
  if (place_ > 0) {
    return SendTo((place_ - 1) / world_.fan_out, [merged](Process& parent) {
      if (parent.committer_) parent.committer_->Receive(merged).IgnoreError();
    });
  }
  const v1::Decision decision = Committer::Decide(merged);
  if (!committer_->NeedsWitness(decision)) return Learn(decision, committer_);
  SendTo(*TwinOf(layout_, 0),
         [root = shared_from_this(), own = committer_, decision](Process& witness) {
           if (!witness.committer_->Witness(decision).ok()) return;
           witness.world_.Post(root, [root, own, decision] {
             own->Witnessed(decision);
             root->Learn(decision, own);
           });
         });
}

void Process::Learn(const v1::Decision& decision, const std::shared_ptr<Committer>& committer) {
  if (!committer->Learn(decision).ok()) return;
  const std::shared_ptr<ShardLifecycle::State> state = lifecycle_.current();
  Require(
      state &&
          lifecycle_.Commit(CommitId{decision.commit_id()}, [&] { return state->Apply(); }).ok(),
      "a decision must fit the state");
  stage_ = Stage::kIdle;
  for (const int child : Children()) {
    SendTo(child, [decision](Process& to) { to.Learn(decision, to.committer_); });
  }
  if (world_.state->record().keeping().phase() == v1::Keeping::PHASE_RUNNING &&
      std::ranges::count(world_.state->record().members(), v1::ROSTER_STATE_ACTIVE,
                         &v1::Member::roster_state) != layout_.holders_size()) {
    Halt(/*planned=*/true);
  }
}

// ---- Recovery

void Process::Ask() {
  asking_ = true;
  // A call that its caller has given up on may still arrive, at any later time.
  if (world_.draw.OneIn(20)) {
    world_.Post(nullptr, [&world = world_, request = request_] {
      world.state->Apply(request).IgnoreError();
    });
  }
  world_.Post(nullptr, [self = shared_from_this(), request = request_] {
    const auto response = self->world_.state->Apply(request);
    self->world_.Post(self, [self, response] {
      self->asking_ = false;
      if (response.ok()) self->Follow(*response);
    });
  });
}

void Process::Follow(const v1::RecoverResponse& response) {
  const v1::Keeping& keeping = response.keeping();
  request_.mutable_model()->set_generation(keeping.generation());
  const ShardLifecycle::Action action = Must(lifecycle_.Follow(keeping));
  if (action == ShardLifecycle::Action::kRun) return Run(keeping.layout());
  if (action == ShardLifecycle::Action::kReport) {
    request_.mutable_commit_report()->set_commit_id(ToWire(lifecycle_.seen()));
    request_.mutable_commit_report()->set_joins(true);
    return;
  }
  settled_in_ = keeping.generation();
  request_.mutable_ready();
  if (action == ShardLifecycle::Action::kFill) to_fill_ = keeping;
}

void Process::Fill() {
  const v1::Keeping& keeping = *to_fill_;
  const v1::Layout& from = keeping.layout();
  std::optional<std::vector<Gradient>> applied;
  bool stale = world_.state->record().keeping().generation() != keeping.generation();
  for (int member = 0; member < from.holders_size() && !stale; ++member) {
    const bool lost = from.holders(member).incarnation() == 0;
    const std::shared_ptr<Process> holder =
        world_.At(from.holders(lost ? *TwinOf(from, member) : member));
    stale = holder->dead || holder->evicted;
    const Copy* copy = stale || holder->paused
                           ? nullptr
                           : holder->Find(from.holders_size(), member, keeping.generation());
    if (copy == nullptr && !stale) return;
    Require(stale || copy->applied == applied.value_or(copy->applied),
            "all shards must be at one step");
    if (!stale) applied = copy->applied;
  }
  if (stale) {
    request_.mutable_fault();
  } else {
    const int place = *PlaceOf(keeping.proposal(), rank);
    auto shards = std::make_shared<Shards>(world_);
    shards->members = keeping.proposal().holders_size();
    shards->copies = {{place, *applied}, {keeping.proposal().holders(place).twin_of(), *applied}};
    lifecycle_.Filled(shards, keeping);
    std::vector<int> children;
    layout_ = keeping.proposal();
    place_ = place;
    for (const int child : Children()) children.push_back(layout_.holders(child).rank());
    committer_ = std::make_shared<Committer>(GenerationId{keeping.generation()}, rank, children,
                                             /*has_witness=*/place == 0);
  }
  to_fill_.reset();
}

void Process::Run(const v1::Layout& layout) {
  Require(layout.generation() == layout_.generation(), "a layout must be run as it was filled");
  running_ = true;
  stage_ = Stage::kIdle;
}

}  // namespace shardkeep::simulation
