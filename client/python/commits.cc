#include <nanobind/stl/map.h>

#include "client/python/shared_model.h"

namespace shardkeep {
namespace {

using Groups = const std::vector<ParameterGroup>&;

// Binds a call that returns a StepOutcome. Python gets whether the weights were updated.
template <typename Argument, typename Method>
auto BindStep(Method method) {
  return [method](SharedModel& self, Argument argument) {
    return Bind<kControl, Argument>(method)(self, argument) == StepOutcome::kCommitted;
  };
}

void BindResumption(nb::module_& module) {
  nb::class_<Origin>(module, "Origin").def(nb::init<std::string, bool>(), "name"_a, "transposed"_a);
  nb::class_<Resumption>(module, "Resumption")
      .def_prop_ro("tracked",
                   [](const Resumption& self) {
                     return nb::bytes(self.tracked.data(), self.tracked.size());
                   })
      .def_prop_ro("stages", [](const Resumption& self) { return ToBytes(self.stages); })
      .def_ro("steps", &Resumption::steps)
      .def_ro("exact", &Resumption::exact)
      .def_ro("borrowed", &Resumption::borrowed)
      .def_ro("dismissed", &Resumption::dismissed)
      .def_ro("moved", &Resumption::moved)
      .def_ro("saved_steps", &Resumption::saved_steps)
      .def_ro("path", &Resumption::path)
      .def_ro("passed_over", &Resumption::passed_over);
}

void BindRecovery(nb::module_& module, nb::class_<SharedModel>& bound) {
  nb::enum_<TrainerState>(module, "TrainerState")
      .value("RUNNING", TrainerState::kRunning)
      .value("DEFERRED", TrainerState::kDeferred)
      .value("OVERTAKEN", TrainerState::kOvertaken)
      .value("VOTING", TrainerState::kVoting)
      .value("COMMITTED_EARLY", TrainerState::kCommittedEarly)
      .value("KEEPING", TrainerState::kKeeping)
      .value("DISCARDING", TrainerState::kDiscarding)
      .value("CATCHING_UP", TrainerState::kCatchingUp)
      .value("REMOVED", TrainerState::kRemoved)
      .value("FAILED", TrainerState::kFailed);
  const auto hide_faults = [](SharedModel& self, nb::object handler) {
    self.fault_handler = std::move(handler);
  };
  bound.def("hide_faults", hide_faults, "handler"_a)
      .def("state", Bind<kControl>(&Model::trainer_state))
      .def("kept", Bind<kControl>(&Model::kept))
      .def("inherited", Bind<kControl>(&Model::inherited))
      .def("interrupted", Bind<kControl>(&Model::interrupted))
      .def("await_interruption", Bind<kControl>(&Model::AwaitInterruption))
      .def("recover", Bind<kControl, bool>(&Model::Recover), "keep_edits"_a)
      .def("restore", Bind<kControl>(&Model::Restore));
}

}  // namespace

void BindCommits(nb::module_& module, nb::class_<SharedModel>& bound) {
  const auto save = [](Model& model, const std::string& directory, int keep_last, bool scheduled) {
    return model.Save(directory, {keep_last, scheduled});
  };
  const auto await_save = [](Model& model, uint64_t id, double seconds) {
    return model.AwaitSave(id, absl::Seconds(seconds));
  };
  const auto track = [](SharedModel& self, const nb::bytes& state) {
    Bind<kControl, absl::string_view> (&Model::Track)(self, {state.c_str(), state.size()});
  };
  const auto keep = [](SharedModel& self, std::optional<int> replicas, bool elastic, bool joint,
                       bool checkpoints, const std::string& rescue,
                       const std::string& how_to_resume, int models) {
    Bind<kControl, const KeepOptions&> (&Model::Keep)(
        self, {replicas, elastic, joint, checkpoints, rescue, how_to_resume, models});
  };
  const auto notes = [](Model& model, bool continues, const std::vector<int>& written,
                        const std::string& others, bool partial) {
    model.SetStepNotes({continues, written, others, partial});
  };
  BindResumption(module);
  BindRecovery(module, bound);
  bound
      .def("save", Bind<kControl, const std::string&, int, bool>(save), "directory"_a,
           "keep_last"_a, "scheduled"_a)
      .def("await_save", Bind<kControl, uint64_t, double>(await_save), "save"_a, "seconds"_a)
      .def("read_checkpoint",
           Bind<kControl, const std::string&, const std::map<std::string, Origin>&>(
               &Model::ReadForeignCheckpoint),
           "path"_a, "origins"_a)
      .def("load", Bind<kControl>(&Model::Load))
      .def("set_step_notes",
           Bind<kControl, bool, const std::vector<int>&, const std::string&, bool>(notes),
           "continues"_a, "written"_a, "other_writes"_a, "partial"_a)
      .def_rw("holds_update", &SharedModel::holds_update)
      .def("step", BindStep<Groups>(&Model::Step), "groups"_a)
      .def("committed_steps", Bind<kControl>(&Model::committed_steps))
      .def("set_committed_steps", Bind<kControl, int64_t>(&Model::SetCommittedSteps), "steps"_a)
      .def("track", track, "state"_a)
      .def("begin_step", Bind<kControl, Groups>(&Model::BeginStep), "groups"_a)
      .def("finish_step", BindStep<bool>(&Model::FinishStep), "early"_a)
      .def("flush", Bind<kControl, bool>(&Model::Flush), "early"_a)
      .def("repeat_step", Bind<kControl>(&Model::RepeatStep))
      .def("owes_flush", Bind<kControl>(&Model::owes_flush))
      .def("passes_in_last_step", Bind<kControl>(&Model::passes_in_last_step))
      .def("set_passes_in_last_step", Bind<kControl, int>(&Model::SetPassesInLastStep), "passes"_a)
      .def("keep", keep, "replicas"_a.none(), "elastic"_a, "joint"_a, "checkpoints"_a, "rescue"_a,
           "how_to_resume"_a, "models"_a)
      .def("set_resumable", Bind<kControl, bool>(&Model::SetResumable), "resumable"_a)
      .def("all_resumable", Bind<kControl>(&Model::all_resumable));
}

}  // namespace shardkeep
