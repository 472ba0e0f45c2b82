#include "tests/simulation/world.h"

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "tests/support/expect.h"

namespace shardkeep::simulation {
namespace {

constexpr absl::Duration kLease = absl::Seconds(10);
constexpr int kMostTurns = 200'000;

uint64_t LauncherOf(int rank) { return rank + 1; }

}  // namespace

void Require(bool kept, const char* rule) {
  if (!kept) throw std::runtime_error(rule);
}

World::World(uint64_t seed) : draw(seed), fan_out(draw.OneIn(2) ? 1 : 8) {
  Open(draw.Between(2, 4));
}

void World::Open(int members) {
  state.emplace(Must(JobState::NewRecord("job", members)), kLease);
  for (int rank = 0; rank < members; ++rank) Start(Launch());
  v1::OfferModelRequest offer;
  for (int rank = 0; rank < members; ++rank) offer.add_group(rank);
  *offer.mutable_spec() = ToProto(ModelSpec{.tensors = {{"w", {100}}}});
  v1::AnswerPlanRequest answer;
  for (const auto& process : processes_) {
    *offer.mutable_caller() = process->caller();
    offer.set_offer_id(process->caller().incarnation());
    if (const auto plan = state->Apply(offer); plan.ok()) *answer.mutable_model() = plan->model();
  }
  for (const auto& process : processes_) {
    *answer.mutable_caller() = process->caller();
    state->Apply(answer).IgnoreError();
    process->Begin(answer.model(), members);
  }
}

// Returns the rank that the new launcher has got.
int World::Launch() {
  v1::JoinNodeRequest request;
  request.set_nodes(state->record().members_size());
  request.set_members_per_node(1);
  request.set_launcher(LauncherOf(static_cast<int>(processes_.size())));
  return Must(state->Apply(request)).ranks(0);
}

void World::Start(int rank) {
  const uint64_t incarnation = by_incarnation_.size() + 1;
  auto process = by_incarnation_[incarnation] = std::make_shared<Process>(*this, rank, incarnation);
  v1::RegisterRequest request;
  *request.mutable_caller() = process->caller();
  request.set_world_size(state->record().members_size());
  request.mutable_worker()->set_failure_domain(absl::StrCat("host ", rank));
  request.mutable_worker()->add_transports(v1::TRANSPORT_GLOO);
  Must(state->Apply(request));
  processes_.resize(std::max<size_t>(processes_.size(), rank + 1));
  processes_[rank] = process;
}

World::Outcome World::Run() {
  for (int turn = 0; !Finished(); ++turn) {
    Require(turn < kMostTurns, "the job must start");
    Turn();
  }
  // Faults come in bursts, so that many strike a recovery.
  for (int faults = draw.Between(1, 4); faults > 0 && !Ended(); --faults) {
    target_ = log_.size() + 100;
    const int calm = draw.OneIn(2) ? draw.Between(0, 30) : draw.Between(0, 250);
    for (int turn = 0; turn < calm && !Ended(); ++turn) Turn();
    if (!Ended()) InjectFault();
  }
  target_ = log_.size() + 2;
  for (int turn = 0; !Ended() && !Finished(); ++turn) {
    Require(turn < kMostTurns, "the job must go on once its faults are over");
    Turn();
  }
  return outcome_;
}

void World::Turn() {
  const int rank = draw.Between(0, static_cast<int>(processes_.size()) - 1);
  Process& process = *processes_[rank];
  const bool awake = !process.dead && !process.paused && !process.evicted;
  const int choice = draw.Between(0, 99);
  if (choice < 45) {
    Deliver();
  } else if (choice < 90) {
    if (awake) process.Act();
  } else if (choice < 94) {
    if (awake) process.Heartbeat();
  } else if (choice < 96) {
    PassTime();
  } else if (choice < 99) {
    Supervise(rank);
  } else {
    process.paused = false;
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
  if (!message.to || !(message.to->dead || message.to->evicted)) message.delivery();
}

void World::PassTime() {
  for (const auto& process : processes_) {
    // A heartbeat that renews the lease may be slow to bring its answer.
    v1::HeartbeatRequest request;
    *request.mutable_caller() = process->caller();
    if (!process->dead && !process->paused) state->Apply(request).IgnoreError();
  }
  state->Advance(kLease / 2);
}

void World::Supervise(int rank) {
  Process& process = *processes_[rank];
  if (state->record().members(rank).roster_state() == v1::ROSTER_STATE_REMOVED) return;
  if (process.evicted && !process.dead) {
    process.dead = true;
    Start(rank);  // An evicted worker registers again by itself.
  } else if (process.dead) {
    v1::ReportExitRequest request;
    request.set_rank(rank);
    request.set_state(v1::MEMBER_STATE_LOST);
    request.set_launcher(state->record().members(rank).launcher());
    const auto response = state->Apply(request);
    if (response.ok() && response->action() == v1::ReportExitResponse::ACTION_RESTART) Start(rank);
  }
}

void World::InjectFault() {
  ++outcome_.faults;
  const std::vector<int> ranks = RanksOf(state->record().keeping().layout());
  // The root of the vote is where most can go wrong.
  const int rank = ranks[draw.OneIn(3) ? 0 : draw.Between(0, static_cast<int>(ranks.size()) - 1)];
  Process& process = *processes_[rank];
  const int choice = draw.Between(0, 9);
  if (choice < 3) {
    process.dead = true;
    // What it has sent may die with it.
    if (draw.OneIn(2))
      std::erase_if(messages_,
                    [&](const Message& message) { return message.to && message.to->running(); });
  } else if (choice < 6) {
    process.paused = true;
    for (int half = draw.Between(0, 2); half > 0; --half) PassTime();
  } else if (choice < 7) {
    if (!process.dead && !process.evicted) process.Halt();  // Its trainer has crashed.
  } else if (choice < 8) {
    state.emplace(v1::Job(state->record()), kLease);
  } else if (choice < 9) {
    const auto& members = state->record().members();
    if (std::ranges::all_of(members, HasWorker)) Start(Launch());
  } else if (std::ranges::count(state->record().members(), v1::ROSTER_STATE_ACTIVE,
                                &v1::Member::roster_state) > 2) {
    v1::DrainRequest request;
    request.add_ranks(rank);
    state->Apply(request).IgnoreError();
  }
}

std::shared_ptr<Process> World::At(const v1::Layout::Holder& holder) const {
  return by_incarnation_.at(holder.incarnation());
}

void World::Report(const std::vector<Gradient>& applied) {
  Require(applied.back() != 0, "a step must not be applied without its gradient");
  Require(applied.size() < 2 || applied.back() != applied[applied.size() - 2],
          "a step must not be applied twice");
  if (applied.size() > log_.size()) log_.push_back(applied.back());
  Require(applied.size() <= log_.size() && std::equal(applied.begin(), applied.end(), log_.begin()),
          "a step that has been applied anywhere must not be lost");
}

// The job may end only when a shard has lost both its copies.
bool World::Ended() {
  const v1::Job& job = state->record();
  if (job.has_keeping()) {
    last_layout_ = job.keeping().layout();
    outcome_.generations = job.keeping().generation();
    return false;
  }
  const auto lost = [&](int place) {
    const v1::Member& member = job.members(last_layout_.holders(place).rank());
    return !HasWorker(member) || member.incarnation() != last_layout_.holders(place).incarnation();
  };
  for (int place = 0; place < last_layout_.holders_size(); ++place) {
    if (lost(place) && lost(*TwinOf(last_layout_, place))) return outcome_.lost_two_copies = true;
  }
  throw std::runtime_error("the job has ended: " + job.job_failure().error().message());
}

bool World::Finished() const {
  const v1::Keeping& keeping = state->record().keeping();
  if (wants_steps() || keeping.phase() != v1::Keeping::PHASE_RUNNING) return false;
  return std::ranges::all_of(keeping.layout().holders(), [&](const v1::Layout::Holder& holder) {
    const Process& process = *At(holder);
    return process.running() && !process.dead &&
           std::ranges::all_of(process.shards().copies,
                               [&](const Copy& copy) { return copy.applied == log_; });
  });
}

}  // namespace shardkeep::simulation
