#include "server/events.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

using Events = std::vector<std::string>;

void AddMember(const v1::Member& before, const v1::Member& after, Events& events) {
  const auto add = [&](const auto&... parts) {
    events.push_back(absl::StrCat("rank ", after.rank(), parts...));
  };
  if (after.incarnation() != before.incarnation() && after.incarnation() != 0) {
    add("'s worker has registered on ", after.worker().hostname());
  }
  if (after.state() != before.state() && HasEnded(after)) events.push_back(after.reason());
  if (after.silent() && !before.silent()) {
    add("'s worker has fallen silent. It is waited for, since state would be lost with it");
  }
  if (before.silent() && IsHeard(after)) add("'s worker is heard again");
  if (after.hung() && !before.hung()) events.push_back(after.reason());
  if (after.dismissal() != before.dismissal()) add(" is sent away: ", after.dismissal());
  if (after.trainer_pid() != before.trainer_pid() && after.trainer_pid() != 0) {
    add("'s trainer has attached");
  }
  if (after.roster_state() == before.roster_state()) return;
  if (after.roster_state() == v1::ROSTER_STATE_JOINING) add(" is joining");
  if (after.roster_state() == v1::ROSTER_STATE_LEAVING) add(" is leaving");
  if (after.roster_state() == v1::ROSTER_STATE_REMOVED) add(" is out of the job");
}

void AddModels(const v1::Job& before, const v1::Job& after, Events& events) {
  std::map<uint64_t, v1::ModelPhase> phases;
  for (const v1::Group& group : before.groups()) {
    for (const v1::Model& model : group.models()) phases[model.id()] = model.phase();
  }
  for (const v1::Group& group : after.groups()) {
    for (const v1::Model& model : group.models()) {
      if (model.phase() == phases[model.id()] || model.phase() < v1::MODEL_PHASE_RUNNING) continue;
      if (model.reshard_channel() && !model.has_error()) continue;
      events.push_back(absl::StrCat(
          "model \"", model.name(), "\" ",
          model.has_error() ? "has failed: " + model.error().message() : "is running"));
    }
  }
}

}  // namespace

Events EventsBetween(const v1::Job& before, const v1::Job& after) {
  Events events;
  for (const v1::Member& member : after.members()) {
    const bool known = member.rank() < before.members_size();
    AddMember(known ? before.members(member.rank()) : v1::Member::default_instance(), member,
              events);
  }
  AddModels(before, after, events);
  const v1::Keeping& keeping = after.keeping();
  if (keeping.generation() > before.keeping().generation()) {
    events.push_back("a generation has ended: " + keeping.cause());
  }
  if (keeping.stop_reason() != before.keeping().stop_reason() && after.has_keeping()) {
    events.push_back("the job saves its state and stops: " + keeping.stop_reason());
  }
  if (before.has_keeping() &&
      keeping.layout().generation() > before.keeping().layout().generation()) {
    events.push_back(absl::StrCat(
        "generation ", keeping.generation(), " runs on ", NameRanks(RanksOf(keeping.layout())),
        TwinOf(keeping.layout(), 0) ? ", with twins" : ", without twins"));
  }
  if (before.has_keeping() && !after.has_keeping() && after.job_failure().has_error()) {
    events.push_back(after.job_failure().error().message());
  }
  return events;
}

}  // namespace shardkeep
