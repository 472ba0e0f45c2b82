#include <nanobind/stl/map.h>

#include "client/python/shared_model.h"

namespace shardkeep {
namespace {

using Groups = const std::vector<ParameterGroup>&;

// Binds a call that returns a StepOutcome. Python gets whether the weights were updated.
template <typename Argument, typename Method>
auto BindStep(Method method) {
  return [method](SharedModel& self, Argument argument) {
    return Bind<Argument>(method)(self, argument) == StepOutcome::kCommitted;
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

}  // namespace

void BindCommits(nb::module_& module, nb::class_<SharedModel>& bound) {
  const auto save = [](Model& model, const std::string& directory, int keep_last, bool scheduled) {
    return model.Save(directory, {keep_last, scheduled});
  };
  const auto await_save = [](Model& model, uint64_t id, double seconds) {
    return model.AwaitSave(id, absl::Seconds(seconds));
  };
  const auto track = [](SharedModel& self, const nb::bytes& state) {
    Bind<absl::string_view> (&Model::Track)(self, {state.c_str(), state.size()});
  };
  const auto keep = [](SharedModel& self, std::optional<int> replicas, bool elastic, bool joint,
                       bool checkpoints, const std::string& rescue) {
    Bind<const KeepOptions&> (&Model::Keep)(self, {replicas, elastic, joint, checkpoints, rescue});
  };
  BindResumption(module);
  bound
      .def("save", Bind<const std::string&, int, bool>(save), "directory"_a, "keep_last"_a,
           "scheduled"_a)
      .def("await_save", Bind<uint64_t, double>(await_save), "save"_a, "seconds"_a)
      .def("read_checkpoint",
           Bind<const std::string&, const std::map<std::string, Origin>&>(
               &Model::ReadForeignCheckpoint),
           "path"_a, "origins"_a)
      .def("load", Bind<>(&Model::Load))
      .def("step", BindStep<Groups>(&Model::Step), "groups"_a)
      .def("committed_steps", Bind<>(&Model::committed_steps))
      .def("track", track, "state"_a)
      .def("begin_step", Bind<Groups>(&Model::BeginStep), "groups"_a)
      .def("offer_step", Bind<>(&Model::OfferStep))
      .def("finish_step", BindStep<bool>(&Model::FinishStep), "early"_a)
      .def("flush", Bind<bool>(&Model::Flush), "early"_a)
      .def("owes_flush", Bind<>(&Model::owes_flush))
      .def("passes_in_last_step", Bind<>(&Model::passes_in_last_step))
      .def("set_passes_in_last_step", Bind<int>(&Model::SetPassesInLastStep), "passes"_a)
      .def("keep", keep, "replicas"_a.none(), "elastic"_a, "joint"_a, "checkpoints"_a, "rescue"_a)
      .def("set_resumable", Bind<bool>(&Model::SetResumable), "resumable"_a)
      .def("all_resumable", Bind<>(&Model::all_resumable))
      .def("inherited", Bind<>(&Model::inherited))
      .def("interrupted", Bind<>(&Model::interrupted))
      .def("await_interruption", Bind<>(&Model::AwaitInterruption))
      .def("resume", Bind<bool>(&Model::Resume), "keep_edits"_a);
}

}  // namespace shardkeep
