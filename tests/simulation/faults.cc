// The methods of World that make a bad day.
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "tests/simulation/world.h"

namespace shardkeep::simulation {

void World::InjectFault() {
  const std::vector<int> ranks = RanksOf(layout_);
  // The root of the vote is where most can go wrong.
  const int rank = ranks[draw.OneIn(3) ? 0 : draw.Between(0, static_cast<int>(ranks.size()) - 1)];
  Process& process = *processes_[rank];
  const int choice = draw.Between(0, 9);
  if (!process.in_service()) return;
  choice < 6 ? HarmMember(process) : choice < 8 ? HarmCoordinator(process) : ChangeMembers(process);
}

void World::HarmMember(Process& process) {
  const int choice = draw.Between(0, 19);
  if (choice < 7) {
    process.dead = true;
    struck_.insert(&process);
    // What it has sent may die with it.
    if (!draw.OneIn(2)) return;
    std::erase_if(messages_, [&](const Message& message) {
      return message.to && message.to->state() == Process::State::kRunning;
    });
  } else if (choice < 13) {
    process.paused = true;
    struck_.insert(&process);
    for (int ticks = draw.Between(0, 4); ticks > 0; --ticks) PassTime();
  } else if (choice < 15) {
    process.CrashTrainer();
  } else if (choice < 16) {
    process.hangs = process.has_trainer() && !any_hangs();  // Someone must wait for it.
  } else if (choice < 18) {                                 // A signal ends some workers, or all.
    may_stop_ = true;
    for (const auto& other : processes_) {
      const bool signalled = other.get() == &process || draw.OneIn(2);
      if (signalled && other->in_service()) other->Handle(WorkerMachine::ExitWanted{"SIGTERM."});
    }
  } else {
    may_stop_ = true;
    choice < 19 ? process.CrashTrainer(/*final=*/true)
                : process.Handle(WorkerMachine::StopOrdered{"Ctrl-C."});
  }
}

void World::HarmCoordinator(Process& process) {
  const int choice = draw.Between(0, 9);
  const absl::Duration length = draw.Between(1, 6) * kLease / 2;
  if (choice < 2) {
    state_.emplace(v1::Job(record()), kLease);
  } else if (choice < 4) {
    for (const auto& each : processes_) each->cut_off = length;
  } else if (choice < 6) {
    process.cut_off = draw.OneIn(2) ? length : 2 * kTimeout;
    needs_all_ = true;
  } else if (choice < 7) {
    disk_failure_ = length;
  } else {
    may_stop_ = forgotten_ = true;
    choice < 9 ? void(state_.emplace(*backup_, kLease)) : state_.reset();
    // The launchers stop a job that can neither recover nor train.
    Post(nullptr, [this] {
      for (const auto& each : processes_) {
        if (each->in_service() && (each->hangs || draw.OneIn(4))) each->CrashTrainer();
      }
    });
  }
}

void World::ChangeMembers(const Process& process) {
  const auto& members = record().members();
  if (draw.OneIn(3)) {
    v1::DrainRequest request;
    request.add_ranks(process.rank);
    const auto is_fit = [&](const v1::Member& member) {
      return member.roster_state() == v1::ROSTER_STATE_ACTIVE && !processes_[member.rank()]->misfit;
    };
    if (std::ranges::count_if(members, is_fit) <= 2) return;
    Call(request).IgnoreError();
    if (members[process.rank].roster_state() != v1::ROSTER_STATE_ACTIVE) released_.insert(&process);
  } else if (std::ranges::all_of(members, IsHeard) && record().keeping().stop_reason().empty()) {
    const absl::StatusOr<int> rank = Launch();
    if (!rank.ok()) return;
    Start(*rank);
    processes_[*rank]->misfit = draw.OneIn(2);
    needs_all_ = needs_all_ || processes_[*rank]->misfit;
  }
}

bool World::LostByFaults() const {
  for (int place = 0; place < layout_.holders_size(); ++place) {
    const Process* const owner = At(layout_.holders(place)).get();
    const Process* const twin = At(layout_.holders(*TwinOf(layout_, place))).get();
    const auto left = [&](const Process* process) {
      return struck_.contains(process) || released_.contains(process);
    };
    if (left(owner) && left(twin) && (struck_.contains(owner) || struck_.contains(twin)))
      return true;
  }
  return false;
}

}  // namespace shardkeep::simulation
