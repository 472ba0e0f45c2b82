#include "tests/simulation/world.h"

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "tests/support/expect.h"
#include "worker/protocol/rescue_plan.h"

namespace shardkeep::simulation {
namespace {

constexpr int kMostTurns = 200'000;
constexpr absl::Duration kTick = absl::Milliseconds(2500);

bool IsAwake(const Process& process) { return process.in_service() && !process.paused; }

}  // namespace

World::World(uint64_t seed) : draw(seed), fan_out(draw.OneIn(2) ? 1 : 8) {
  Open(draw.Between(2, 4));
}

void World::Open(int members) {
  state_.emplace(Must(JobState::NewRecord("job", members)), kLease);
  v1::OfferModelRequest offer;
  for (int rank = 0; rank < members; ++rank) {
    offer.add_group(rank);
    v1::Layout::Holder& holder = *layout_.add_holders();
    holder.set_rank(rank);
    holder.set_incarnation(Register(Must(Launch()))->caller().incarnation());
  }
  *offer.mutable_spec() = ToProto(ModelSpec{.tensors = {{"w", {100}}}});
  v1::AnswerPlanRequest answer;
  for (const auto& process : processes_) {
    *offer.mutable_caller() = process->caller();
    offer.set_offer_id(process->caller().incarnation());
    if (const auto plan = Call(offer); plan.ok()) *answer.mutable_model() = plan->model();
  }
  layout_.set_generation(answer.model().generation());
  for (const auto& process : processes_) {
    *answer.mutable_caller() = process->caller();
    Call(answer).IgnoreError();
    process->Begin(answer.model(), layout_);
  }
}

// Returns the rank that the new launcher has got.
absl::StatusOr<int> World::Launch() {
  v1::JoinNodeRequest request;
  request.set_nodes(record().members_size());
  request.set_members_per_node(1);
  request.set_launcher(by_incarnation_.size() + 1);
  SK_ASSIGN_OR_RETURN(const auto response, state_->Apply(request));
  return response.ranks(0);
}

std::shared_ptr<Process> World::Register(int rank) {
  const uint64_t incarnation = by_incarnation_.size() + 1;
  auto process = by_incarnation_[incarnation] = std::make_shared<Process>(*this, rank, incarnation);
  v1::RegisterRequest request;
  *request.mutable_caller() = process->caller();
  request.set_world_size(record().members_size());
  request.mutable_worker()->set_failure_domain(absl::StrCat("host ", rank));
  request.mutable_worker()->add_transports(v1::TRANSPORT_GLOO);
  Must(state_->Apply(request));
  processes_.resize(std::max<size_t>(processes_.size(), rank + 1));
  return processes_[rank] = process;
}

void World::Start(int rank) { Register(rank)->Inherit(ModelId{record().keeping().model_id()}); }

World::Outcome World::Run() {
  for (int turn = 0; !Finished(); ++turn) {
    Require(turn < kMostTurns, "the job must start");
    Turn();
  }
  // Faults come in bursts, so that many strike a recovery.
  for (int faults = draw.Between(1, 4); faults > 0 && !Ended(); --faults) {
    target_ = log_.size() + 100;
    if (state_ && (!backup_ || draw.OneIn(3))) backup_ = record();
    const int calm = draw.OneIn(2) ? draw.Between(0, 40) : draw.Between(0, 400);
    for (int turn = 0; turn < calm && !Ended(); ++turn) Turn();
    if (!Ended() && record().has_keeping() && !forgotten_) InjectFault();
  }
  target_ = log_.size() + 2;
  for (int turn = 0; !Ended() && !Finished(); ++turn) {
    Require(turn < kMostTurns, "the job must go on or stop once its faults are over");
    Turn();
  }
  return outcome_;
}

void World::Turn() {
  const int rank = draw.Between(0, static_cast<int>(processes_.size()) - 1);
  const std::shared_ptr<Process> process = processes_[rank];
  const int choice = draw.Between(0, 99);
  if (choice < 30) {
    Deliver();
  } else if (choice < 92) {
    if (IsAwake(*process)) process->Act();
  } else if (choice < 95) {
    const auto response = IsAwake(*process) ? Renew(*process) : absl::UnavailableError("");
    if (!absl::IsUnavailable(response.status()) && !absl::IsInternal(response.status())) {
      process->OnHeartbeat(response);
    }
  } else if (choice < 97) {
    PassTime();
  } else if (choice < 99) {
    Supervise(rank);
  } else {
    process->paused = false;
  }
}

void World::Post(const std::shared_ptr<Process>& to, std::function<void()> delivery) {
  messages_.push_back({to, std::move(delivery)});
}

void World::Deliver() {
  if (messages_.empty()) return;
  // The oldest are passed over more often than not, so some are very late.
  const int last = static_cast<int>(messages_.size()) - 1;
  const auto chosen = messages_.begin() + std::max(draw.Between(0, last), draw.Between(0, last));
  if (chosen->to && chosen->to->paused && !chosen->to->dead) return;
  const Message message = std::move(*chosen);
  messages_.erase(chosen);
  if (!message.to || message.to->in_service()) message.delivery();
}

// Sends a heartbeat, and a second one with the results of the probes that the first asks for.
absl::StatusOr<v1::HeartbeatResponse> World::Renew(const Process& process) {
  if (process.cut_off > absl::ZeroDuration()) return absl::UnavailableError("it is cut off.");
  v1::HeartbeatRequest request = process.Heartbeat();
  SK_ASSIGN_OR_RETURN(const v1::HeartbeatResponse response, Call(request));
  for (const v1::Probe& asked : response.job().probes()) {
    const Process& other = *by_incarnation_.at(asked.incarnation());
    v1::Probe& probe = *request.add_probes() = asked;
    if (other.dead) probe.set_result(v1::Probe::RESULT_DEAD);
    if (!other.dead && !other.paused) probe.set_result(v1::Probe::RESULT_ALIVE);
  }
  return request.probes().empty() ? response : Call(request);
}

void World::PassTime() {
  const auto is_absent = [](const auto& process) {
    return process->paused || process->cut_off > absl::ZeroDuration();
  };
  // The schedule delays messages without limit, so only a wait that has a cause counts.
  const bool held_up = forgotten_ || disk_failure_ > absl::ZeroDuration() ||
                       std::ranges::any_of(processes_, is_absent);
  for (const auto& process : processes_) {
    // A heartbeat that renews the lease may be slow to bring its answer.
    if (IsAwake(*process)) Renew(*process).IgnoreError();
    process->cut_off -= kTick;
    const bool holds = process->lifecycle.stored_generation() >= layout_.generation();
    if (held_up && IsAwake(*process) && process->Wait(kTick) && holds) may_stop_ = true;
  }
  disk_failure_ -= kTick;
  if (state_) state_->Advance(kTick);
}

// Does what the member's launcher does.
void World::Supervise(int rank) {
  Process& process = *processes_[rank];
  if (forgotten_ && IsAwake(process) && !process.has_trainer()) {
    process.Handle(WorkerMachine::ExitWanted{"its trainer cannot be restarted."});
  }
  if (forgotten_ || process.cut_off > absl::ZeroDuration() || !record().has_keeping()) return;
  const v1::Member& member = record().members(rank);
  if (record().keeping().phase() == v1::Keeping::PHASE_STOPPING) return;
  if (member.hung() && IsAwake(process)) process.CrashTrainer();
  if (process.state() == Process::State::kEnded || member.state() == v1::MEMBER_STATE_LOST) {
    process.dead = true;
  }
  if (process.has_trainer() && !process.dead) return;
  if (member.roster_state() == v1::ROSTER_STATE_REMOVED && !HasWorker(member)) return;
  v1::ReportExitRequest request;
  request.set_rank(rank);
  request.set_state(process.dead ? v1::MEMBER_STATE_LOST : v1::MEMBER_STATE_FAILED);
  request.set_launcher(member.launcher());
  if (disk_failure_ > absl::ZeroDuration() || process.paused) return;
  const auto response = Call(request);
  if (!response.ok() || response->action() != v1::ReportExitResponse::ACTION_RESTART) return;
  process.dead ? Start(rank) : process.StartTrainer();
}

void World::Rescue(Process& leader) {
  std::map<uint64_t, int> sizes;
  std::map<int, std::shared_ptr<Process>> peers;
  for (const auto& held : leader.lifecycle.Held()) {
    const v1::Layout& layout = static_cast<const Shards&>(*held).layout;
    sizes[layout.generation()] = layout.holders_size();
    for (const auto& holder : layout.holders()) peers[holder.rank()] = At(holder);
  }
  std::erase_if(peers, [](const auto& peer) { return !IsAwake(*peer.second); });
  std::map<int, v1::Holdings> holdings;
  for (const auto& [rank, peer] : peers) {
    if (peer->lifecycle.Supersedes(sizes.rbegin()->first))
      return leader.Handle(WorkerMachine::Stopped{"superseded"});
    // A call takes effect at any later time, so the others may train on meanwhile.
    if (peer->state() != Process::State::kStopping)
      return peer->Handle(WorkerMachine::StopOrdered{"a peer stops."});
    if (rank < leader.rank) return;  // That one leads.
    holdings[rank] = peer->lifecycle.Describe();
  }
  const std::optional<RescuePlan> plan = PlanRescue(sizes, holdings);
  for (int place = 0; plan && place < std::ssize(plan->writers); ++place) {
    ShardLifecycle& writer = peers.at(plan->writers[place])->lifecycle;
    const auto state = Must(writer.AtCommit(plan->layout_generation, plan->commit));
    const auto& copies = static_cast<const Shards&>(*state).copies;
    const Copy& copy = *std::ranges::find(copies, place, &Copy::member);
    Require(copy.applied.size() == ToWire(plan->commit), "a checkpoint must be of one commit");
    Require(!copy.early(), "a checkpoint must be of the end of an iteration");
    saved_ = std::max<size_t>(saved_.value_or(0), ToWire(plan->commit));
  }
  v1::ReportRequest report;
  *report.mutable_caller() = leader.caller();
  report.mutable_stop()->set_model_id(record().keeping().model_id());
  report.mutable_stop()->mutable_outcome()->set_saved(plan.has_value());
  if (leader.cut_off <= absl::ZeroDuration()) Call(report).IgnoreError();
  for (const auto& [rank, peer] : peers) {
    const bool has_two_layouts = peer.get() != &leader && peer->lifecycle.Held().size() > 1;
    if (plan || !has_two_layouts) peer->Handle(WorkerMachine::Stopped{"stopped"});
  }
}

std::shared_ptr<Process> World::At(const v1::Layout::Holder& holder) const {
  return by_incarnation_.at(holder.incarnation());
}

bool World::change_wanted() const {
  return std::ranges::any_of(record().members(), [](const v1::Member& member) {
    return member.roster_state() == v1::ROSTER_STATE_JOINING ||
           member.roster_state() == v1::ROSTER_STATE_LEAVING;
  });
}

bool World::any_hangs() const {
  return std::ranges::any_of(processes_,
                             [](const auto& each) { return each->in_service() && each->hangs; });
}

void World::OnApplied(const Commits& applied) {
  Require(applied.back().number != 0, "a step must not be applied without its gradient");
  Require(applied.back().number == applied.size(), "a step must not be applied twice");
  if (applied.size() > log_.size()) log_.push_back(applied.back());
  Require(std::equal(applied.begin(), applied.end(), log_.begin()),
          "a step that has been applied anywhere must not be lost");
}

void World::NoteLayout() {
  const v1::Keeping& keeping = record().keeping();
  if (keeping.layout().generation() > layout_.generation()) layout_ = keeping.layout();
  for (const v1::Layout::Holder& holder : keeping.layout().holders()) {
    const bool goes_on =
        keeping.layout().generation() == layout_.generation() && keeping.stop_reason().empty();
    if (goes_on && !Holds(record(), holder))
      released_.insert(At(layout_.holders(*PlaceOf(layout_, holder.rank()))).get());
  }
  outcome_.generations = std::max(outcome_.generations, keeping.generation());
}

// The job has ended once no worker holds a shard.
bool World::Ended() {
  const auto holds = [](const auto& each) {
    return each->in_service() && !each->lifecycle.Held().empty();
  };
  if (std::ranges::any_of(processes_, holds)) return false;
  outcome_.end = saved_ == log_.size() ? End::kSaved : End::kLost;
  if (LostByFaults()) return true;
  Require(outcome_.end == End::kSaved, "a job must not end without saving its last commit");
  Require(may_stop_ || (has_lost_a_member() && needs_all_), "a job must outlive these faults");
  return true;
}

bool World::Finished() const {
  if (wants_steps()) return false;
  return std::ranges::all_of(layout_.holders(), [&](const v1::Layout::Holder& holder) {
    const Process& process = *At(holder);
    return !process.dead && process.state() == Process::State::kRunning &&
           std::ranges::all_of(process.shards().copies,
                               [&](const Copy& copy) { return copy.applied == log_; });
  });
}

}  // namespace shardkeep::simulation
