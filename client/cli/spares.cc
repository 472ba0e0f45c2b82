#include "client/cli/spares.h"

#include <algorithm>

#include "client/cli/say.h"

namespace shardkeep {

absl::StatusOr<Child> Spares::StartTrainer(const std::string& name, int local,
                                           const Command& command) {
  const bool is_first = started_.insert(local).second;
  std::optional<Child> trainer = is_first ? std::nullopt : Promote(local, command);
  if (!trainer) {
    SK_ASSIGN_OR_RETURN(trainer, Child::Start(name, command));
  }
  trainer->set_name(name);
  for (int added = 0; added * members_ < count_ && std::ssize(spares_) < count_; ++added) {
    if (const absl::Status status = Add(local, command, trainer->pid()); !status.ok()) {
      Say(status.message());
    }
  }
  return *std::move(trainer);
}

void Spares::OnEnded(pid_t pid, int wait_status) {
  for (Spare& spare : spares_) spare.process.OnEnded(pid, wait_status);
  std::erase_if(spares_, [](const Spare& spare) { return !spare.process.running(); });
}

// An import may depend on the rank, so a spare that was made for the same member is best.
std::optional<Child> Spares::Promote(int local, const Command& command) {
  if (spares_.empty()) return std::nullopt;
  const auto own = std::ranges::find(spares_, local, &Spare::local);
  const auto chosen = own != spares_.end() ? own : spares_.begin();
  Spare spare = std::move(*chosen);
  spares_.erase(chosen);
  std::string orders;
  for (const auto& [name, value] : command.variables) {
    absl::StrAppend(&orders, name, "=", value, absl::string_view("\0", 1));
  }
  if (write(spare.orders.get(), orders.data(), orders.size()) == std::ssize(orders)) {
    return std::move(spare.process);
  }
  spare.process.Kill();
  return std::nullopt;
}

absl::Status Spares::Add(int local, Command command, pid_t trainer) {
  SK_ASSIGN_OR_RETURN(Pipe orders, Pipe::Make());
  // Without these, no import can join the job or its process group.
  for (const char* name : {"MASTER_PORT", "SHARDKEEP_WORKER", "SHARDKEEP_RESTART_EPOCH"}) {
    command.variables.erase(name);
  }
  command.inherited_fd = orders.read_end.get();
  command.variables["SHARDKEEP_SPARE"] = absl::StrCat(command.inherited_fd, " ", trainer);
  SK_ASSIGN_OR_RETURN(Child process, Child::Start("a spare", std::move(command)));
  spares_.push_back({std::move(process), local, std::move(orders.write_end)});
  return absl::OkStatus();
}

}  // namespace shardkeep
