#include <nanobind/stl/map.h>

#include "client/python/shared_model.h"

namespace shardkeep {
namespace {

using Groups = const std::vector<ParameterGroup>&;

// Binds a call whose outcome Python takes as whether the weights were updated.
template <typename Argument, typename Method>
auto BindStep(Method method) {
  return [method](SharedModel& self, Argument argument) {
    return Bind<Argument>(method)(self, argument) == StepOutcome::kCommitted;
  };
}

void BindResumption(nb::module_& module) {
  nb::class_<Origin>(module, "Origin").def(nb::init<std::string, bool>());
  nb::class_<Resumption>(module, "Resumption")
      .def_prop_ro("tracked",
                   [](const Resumption& self) {
                     return nb::bytes(self.tracked.data(), self.tracked.size());
                   })
      .def_prop_ro("stages",
                   [](const Resumption& self) {
                     nb::list stages;
                     for (const std::string& stage : self.stages) {
                       stages.append(nb::bytes(stage.data(), stage.size()));
                     }
                     return stages;
                   })
      .def_ro("steps", &Resumption::steps)
      .def_ro("exact", &Resumption::exact)
      .def_ro("borrowed", &Resumption::borrowed)
      .def_ro("dismissed", &Resumption::dismissed)
      .def_ro("moved", &Resumption::moved)
      .def_ro("saved_steps", &Resumption::saved_steps)
      .def_ro("path", &Resumption::path)
      .def_ro("passed_over", &Resumption::passed_over);
}

void BindCheckpoints(nb::class_<SharedModel>& bound) {
  bound
      .def("save",
           [](SharedModel& self, const std::string& directory, int keep_last, bool scheduled) {
             return self.With([&](Model& model) {
               return model.Save(directory, {keep_last, scheduled});
             });
           })
      .def("await_save",
           [](SharedModel& self, uint64_t id, double seconds) {
             return self.With(
                 [&](Model& model) { return model.AwaitSave(id, absl::Seconds(seconds)); });
           })
      .def("read_checkpoint", Bind<const std::string&, const std::map<std::string, Origin>&>(
                                  &Model::ReadForeignCheckpoint))
      .def("load", Bind<>(&Model::Load));
}

}  // namespace

void BindCommits(nb::module_& module, nb::class_<SharedModel>& bound) {
  BindResumption(module);
  BindCheckpoints(bound);
  bound.def("step", BindStep<Groups>(&Model::Step))
      .def("committed_steps", BindGetter(&Model::committed_steps))
      .def("track",
           [](SharedModel& self, const nb::bytes& state) {
             const absl::string_view view(state.c_str(), state.size());
             self.With([&](Model& model) { return model.Track(view); });
           })
      .def("begin_step", Bind<Groups>(&Model::BeginStep))
      .def("offer_step", Bind<>(&Model::OfferStep))
      .def("finish_step", BindStep<bool>(&Model::FinishStep))
      .def("flush", Bind<bool>(&Model::Flush))
      .def("owes_flush", BindGetter(&Model::owes_flush))
      .def("passes_in_last_step", BindGetter(&Model::passes_in_last_step))
      .def("set_passes_in_last_step", BindInfallible<int>(std::mem_fn(&Model::SetPassesInLastStep)))
      .def("keep",
           [](SharedModel& self, int replicas, bool elastic, bool joint, bool checkpoints,
              const std::string& rescue_directory) {
             const KeepOptions options{replicas < 0 ? std::nullopt : std::optional(replicas),
                                       elastic, joint, checkpoints, rescue_directory};
             self.With([&](Model& model) { return model.Keep(options); });
           })
      .def("set_resumable", BindInfallible<bool>(std::mem_fn(&Model::SetResumable)))
      .def("all_resumable", BindGetter(&Model::all_resumable))
      .def("inherited", BindGetter(&Model::inherited))
      .def("interrupted", BindGetter(&Model::interrupted))
      .def("await_interruption", Bind<>(&Model::AwaitInterruption))
      .def("resume", Bind<bool>(&Model::Resume));
}

}  // namespace shardkeep
