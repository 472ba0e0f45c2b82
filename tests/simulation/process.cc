#include "tests/simulation/process.h"

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"
#include "tests/simulation/world.h"

namespace shardkeep::simulation {

Process::Process(World& world, int own_rank, uint64_t incarnation)
    : rank(own_rank), world_(world), incarnation_(incarnation) {}

v1::Caller Process::caller() const {
  v1::Caller caller;
  caller.set_job("job");
  caller.set_rank(rank);
  caller.set_incarnation(incarnation_);
  return caller;
}

void Process::MakeMachine(ModelId model) {
  model_ = model;
  machine_.emplace(WorkerMachine::Settings{rank, model, OfferId{incarnation_}, kLease, kTimeout},
                   lifecycle);
}

std::shared_ptr<Shards> Process::NewShards(const v1::Layout& layout, Copy copy) const {
  auto shards = std::make_shared<Shards>();
  shards->layout = layout;
  shards->on_applied = std::bind_front(&World::OnApplied, &world_);
  copy.member = *PlaceOf(layout, rank);
  shards->copies = {copy};
  if (const auto& own = layout.holders(copy.member); own.has_twin_of()) {
    copy.member = own.twin_of();
    shards->copies.push_back(std::move(copy));
  }
  return shards;
}

void Process::Begin(const v1::ModelRef& model, const v1::Layout& layout) {
  lifecycle.Begin(NewShards(layout, {}), model.generation());
  MakeMachine(ModelId{model.id()});
  trainer_.emplace(/*inherits=*/false);
  Tell(Attachment::Event::kOpenNew);
  WorkerMachine::GenerationEnded ended;
  ended.fault.set_planned(true);
  v1::RecoveryPolicy& policy = *ended.fault.mutable_policy();
  policy.set_replicas(1);
  policy.set_elastic(true);
  policy.set_max_restarts(100);
  policy.set_min_members(world_.fan_out == 1 ? 2 : 0);
  policy.set_timeout_ms(absl::ToInt64Milliseconds(kTimeout));
  Tell(Attachment::Event::kGenerationEnded);
  Handle(ended);
}

void Process::Inherit(ModelId model) {
  MakeMachine(model);
  StartTrainer();
}

void Process::Act() {
  if (trainer_ && world_.draw.OneIn(2)) return RunTrainer();
  switch (state()) {
    case State::kRunning:
      return Step();
    case State::kReporting:
    case State::kReady:
      return Ask();
    case State::kFetching:
      return Fetch();
    case State::kStopping:
      return world_.Rescue(*this);
    case State::kEnded:
      return;
  }
}

void Process::Handle(const WorkerMachine::Event& event) {
  const State before = state();
  ++events_;
  waited_ = absl::ZeroDuration();
  const WorkerMachine::Actions actions = machine_->Handle(event);
  if (actions.open_shards) settled_in_ = machine_->answer().keeping().generation();
  if (actions.dismiss_trainer) Tell(Attachment::Event::kDismiss);
  if (state() == State::kEnded && trainer_)
    trainer_->replies.emplace_back(TrainerMachine::Failed{});
  if (state() == State::kStopping && before != State::kStopping && committer_)
    committer_->StopAccepting();
  if (state() != State::kRunning) return;
  if (before != State::kRunning) {
    Require(shards().layout.generation() == machine_->answer().keeping().layout().generation(),
            "a layout must be run as it was filled");
    stage_ = Stage::kIdle;
    Tell(Attachment::Event::kGenerationBegan);
  }
  if (machine_->must_halt()) Halt();
}

void Process::Halt(bool planned) {
  if (state() != State::kRunning) return;
  Tell(Attachment::Event::kGenerationEnded);
  requests_.clear();
  trainer_is_slow_ = world_.draw.OneIn(4);
  WorkerMachine::GenerationEnded ended{.seen = committer_->StopAccepting()};
  ended.fault.set_planned(planned);
  Handle(ended);
}

v1::HeartbeatRequest Process::Heartbeat() const {
  v1::HeartbeatRequest request;
  *request.mutable_caller() = caller();
  request.add_model_ids(ToWire(model_));
  if (lifecycle.current()) request.mutable_progress()->set_steps(shards().steps());
  if (!hangs && world_.any_hangs()) request.mutable_progress()->set_waiting_ms(1000);
  return request;
}

void Process::OnHeartbeat(const absl::StatusOr<v1::HeartbeatResponse>& response) {
  using Disowned = WorkerMachine::Disowned;
  if (!response.ok()) {
    const uint64_t generation = lifecycle.stored_generation();
    Handle(Disowned{response.status(),
                    WorkerMachine::JudgeRecord(world_.record(), model_, generation)});
  } else if (const v1::ModelView& view = response->models(0); view.closed()) {
    Handle(Disowned{Aborted("closed"),
                    view.saved() ? Disowned::Shards::kSafe : Disowned::Shards::kAtRisk});
  } else if (!response->job().stop_reason().empty()) {
    Handle(WorkerMachine::StopOrdered{response->job().stop_reason()});
  } else if (view.generation() > lifecycle.stored_generation()) {
    Halt();
  }
}

bool Process::Wait(absl::Duration time) {
  const bool asks = state() == State::kReporting || state() == State::kReady;
  if (!asks || (waited_ += time) < machine_->patience(cut_off <= absl::ZeroDuration()))
    return false;
  Handle(WorkerMachine::Unanswered{"nobody answers."});
  return true;
}

const Copy* Process::Find(int members, int member, uint64_t generation) const {
  if (settled_in_ != generation) return nullptr;
  for (const auto& state : lifecycle.Held()) {
    const auto& held = static_cast<const Shards&>(*state);
    const auto copy = std::ranges::find(held.copies, member, &Copy::member);
    if (held.layout.holders_size() == members && copy != held.copies.end()) return &*copy;
  }
  throw std::runtime_error("a holder lacks its shard");
}

// ---- The trainer

void Process::StartTrainer() {
  trainer_.emplace(/*inherits=*/true);
  awaited_ = Trainer::Open{};
  Tell(Attachment::Event::kOpenRunning);
  Handle(WorkerMachine::TrainerAttached{});
}

void Process::CrashTrainer(bool final) {
  if (!trainer_) return;
  trainer_.reset();
  hangs = false;
  const bool took_part = Tell(Attachment::Event::kDetach) == Attachment::Action::kHalt;
  requests_.clear();
  Handle(WorkerMachine::TrainerCrashed{"a trainer has crashed.", final});
  if (took_part) Halt();
}

void Process::RunTrainer() {
  if (hangs || (trainer_is_slow_ && state() != State::kRunning)) return;
  if (trainer_->requests.empty()) {
    if (misfit && trainer_->has_resumed()) return CrashTrainer(/*final=*/world_.draw.OneIn(2));
    return trainer_->Act(world_.wants_steps(), /*reads_early=*/world_.draw.OneIn(4));
  }
  const Trainer::Request request = trainer_->requests.front();
  trainer_->requests.pop_front();
  const bool resume = std::holds_alternative<Trainer::Resume>(request);
  if (resume) awaited_ = request;
  const auto action = Tell(resume ? Attachment::Event::kResume : Attachment::Event::kRequest);
  if (action == Attachment::Action::kPass && state() == State::kRunning)
    requests_.push_back(request);
}

Process::Attachment::Action Process::Tell(Attachment::Event event) {
  using Action = Attachment::Action;
  const Action action = attachment_.Handle(event);
  if (action == Action::kRepeatRequest && state() == State::kRunning) requests_.push_back(awaited_);
  if (action == Action::kSendInterrupted)
    trainer_->replies.emplace_back(TrainerMachine::Interrupted{});
  if (action == Action::kSendDismissed) trainer_->replies.emplace_back(TrainerMachine::Dismissed{});
  if (action == Action::kRefuseOpen) trainer_->replies.emplace_back(TrainerMachine::Failed{});
  return action;
}

void Process::Reply(const TrainerMachine::Event& reply, Attachment::Event kind) {
  if (Tell(kind) == Attachment::Action::kPass) trainer_->replies.push_back(reply);
}

void Process::Serve(const Trainer::Request& request) {
  const int64_t steps = shards().live_steps();
  if (std::holds_alternative<Trainer::Open>(request)) {
    Reply(TrainerMachine::Inherited{steps}, Attachment::Event::kHandover);
  } else if (std::holds_alternative<Trainer::Resume>(request)) {
    Require(stage_ == Stage::kIdle, "a trainer must not resume in the middle of a step");
    Require(!shards().early(), "a trainer must resume at the end of an iteration");
    Reply(TrainerMachine::Resumed{steps}, Attachment::Event::kHandover);
  } else if (const auto* step = std::get_if<Trainer::Step>(&request)) {
    Require(stage_ == Stage::kIdle && step->steps == steps,
            "a trainer must step from the last commit");
    Require(step->flush == shards().early(), "exactly the early commits must be flushed");
    // Another member's early commit does not wait for this trainer's conclusion.
    stage_ = Stage::kDeferred;
    if (step->flush || NextAttempt().early) Serve(Trainer::Conclude{});
  } else if (stage_ == Stage::kDeferred) {
    Copy& own = shards().copies.front();
    own.buffer = NextAttempt();
    own.prepared = true;
    SendTo(*TwinOf(shards().layout, place_),
           [sent = own.buffer](Process& twin) { twin.replicated_.push_back(sent); });
    stage_ = Stage::kPrepared;
  }
}

// ---- Steps

void Process::SendTo(int place, const Handler& handler) {
  const std::shared_ptr<Process> to = world_.At(shards().layout.holders(place));
  world_.Post(to, [to, handler] { handler(*to); });
}

std::vector<int> Process::Children(int size) const {
  std::vector<int> places;
  for (int child = place_ * world_.fan_out + 1;
       child <= (place_ + 1) * world_.fan_out && child < size; ++child) {
    places.push_back(child);
  }
  return places;
}

// Which commits are early is a fixed function, in place of the sync round that agrees on it.
Attempt Process::NextAttempt() const {
  Attempt next{shards().layout.generation(), shards().own().size() + 1, shards().early()};
  next.early = !next.flush && (next.generation + next.number) % 4 == 0;
  return next;
}

void Process::Step() {
  if (stage_ == Stage::kPrepared) {
    if (std::ranges::count(replicated_, NextAttempt()) > 0) {
      shards().copies.back().buffer = NextAttempt();
      shards().copies.back().prepared = true;
    }
    const absl::StatusOr<CommitId> commit = lifecycle.NextCommit();
    if (!commit.ok()) return;
    v1::Ballot ballot;
    ballot.set_commit_id(ToWire(*commit));
    ballot.add_sums(world_.change_wanted() ? 1 : 0);
    committer_->Cast(std::move(ballot));
    stage_ = Stage::kCast;
  } else if (stage_ == Stage::kCast && committer_->Missing().empty()) {
    stage_ = Stage::kSent;
    Vote();
  } else if (stage_ <= Stage::kDeferred && !requests_.empty()) {
    const Trainer::Request request = requests_.front();
    requests_.pop_front();
    Serve(request);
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
  SendTo(*TwinOf(shards().layout, 0),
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
  const std::shared_ptr<ShardLifecycle::State> state = lifecycle.current();
  Require(state &&
              lifecycle.Commit(CommitId{decision.commit_id()}, [&] { return state->Apply(); }).ok(),
          "a decision must fit the state");
  stage_ = Stage::kIdle;
  for (const int child : Children(shards().layout.holders_size())) {
    SendTo(child, [decision](Process& to) { to.Learn(decision, to.committer_); });
  }
  const bool pause = decision.sums(0) > 0 && !shards().early();
  Reply(TrainerMachine::Stepped{
      .steps = shards().live_steps(), .early = shards().early(), .pause = pause});
  if (pause) Halt(/*planned=*/true);
}

// ---- Recovery

void Process::Ask() {
  if (call_ == events_ || cut_off > absl::ZeroDuration()) return;
  call_ = events_;
  v1::RecoverRequest request = machine_->request();
  *request.mutable_caller() = caller();
  // A call that its caller has given up on may still arrive, at any later time.
  if (world_.draw.OneIn(20)) {
    world_.Post(nullptr, [&world = world_, request] { world.Call(request).IgnoreError(); });
  }
  world_.Post(nullptr, [self = shared_from_this(), request, call = events_] {
    self->world_.Post(self, [self, call, response = self->world_.Call(request)] {
      if (self->events_ != call) return;
      self->call_.reset();
      if (response.ok()) self->Handle(WorkerMachine::Answered{*response});
      if (absl::IsFailedPrecondition(response.status()) || absl::IsNotFound(response.status())) {
        self->OnHeartbeat(response.status());
      }
    });
  });
}

void Process::Fetch() {
  const v1::Keeping& keeping = machine_->answer().keeping();
  const v1::Layout& from = keeping.layout();
  std::optional<Copy> first;
  bool failed = world_.record().keeping().generation() != keeping.generation();
  for (int member = 0; member < from.holders_size() && !failed; ++member) {
    const bool lost = from.holders(member).incarnation() == 0;
    const std::shared_ptr<Process> holder =
        world_.At(from.holders(lost ? *TwinOf(from, member) : member));
    failed = !holder->in_service() || holder->state() == State::kStopping;
    if (failed) break;
    const Copy* copy =
        holder->paused ? nullptr : holder->Find(from.holders_size(), member, keeping.generation());
    if (copy == nullptr) return;
    if (!first) first = {member, copy->applied, copy->undone};
    Require(copy->applied == first->applied && copy->undone == first->undone,
            "all shards must be at one step");
  }
  if (failed) return Handle(WorkerMachine::Fetched{Aborted("a holder has gone.")});
  const v1::Layout& to = keeping.proposal();
  place_ = *PlaceOf(to, rank);
  std::vector<int> children;
  for (const int child : Children(to.holders_size())) children.push_back(to.holders(child).rank());
  committer_ = std::make_shared<Committer>(GenerationId{keeping.generation()}, rank, children,
                                           /*has_witness=*/place_ == 0);
  Handle(WorkerMachine::Fetched{NewShards(to, *first)});
}

}  // namespace shardkeep::simulation
