// Binds the calls that move whole gradients and state between a trainer and the workers.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "client/python/shared_model.h"

namespace shardkeep {
namespace {

using Moves = const std::vector<std::tuple<int, int, TensorArray, uintptr_t>>&;
using Groups = const std::vector<ParameterGroup>&;

std::vector<Move> MovesOf(Moves given) {
  std::vector<Move> moves;
  moves.reserve(given.size());
  for (const auto& [member, tensor, array, at] : given)
    moves.push_back({member, tensor, array, As(at)});
  return moves;
}

void BindGradients(nb::module_& module, nb::class_<SharedModel>& bound) {
  nb::enum_<Statistic>(module, "Statistic")
      .value("SUM", Statistic::kSum)
      .value("MAGNITUDES", Statistic::kMagnitudes)
      .value("NONZEROS", Statistic::kNonzeros)
      .value("MAX", Statistic::kMax)
      .value("MIN", Statistic::kMin);
  bound
      .def("gradient_statistic", Bind<kChange, int, Statistic>(&Model::GradientStatistic),
           "tensor"_a, "statistic"_a)
      .def("read_gradient", Bind<kChange, int, float*>(&Model::ReadGradient), "tensor"_a, "at"_a)
      .def("write_gradient", Bind<kChange, int, float*, int64_t>(&Model::WriteGradient), "tensor"_a,
           "at"_a, "checksum"_a)
      .def("clears_alone", Bind<kChange>(&Model::ClearsAlone))
      .def("read_contribution", Bind<kChange, int, float*>(&Model::ReadContribution), "tensor"_a,
           "at"_a)
      .def("disown_gradients", Bind<kChange, const std::vector<int>&>(&Model::DisownGradients),
           "tensors"_a);
}

void BindRoutes(nb::module_& module, nb::class_<SharedModel>& bound) {
  nb::enum_<TensorArray>(module, "TensorArray")
      .value("WEIGHTS", TensorArray::kWeights)
      .value("MASTERS", TensorArray::kMasters)
      .value("GRADIENT", TensorArray::kGradient);
  const auto gather = [](Model& model, Moves moves, Groups groups) {
    return model.GatherToTrainers(MovesOf(moves), groups);
  };
  const auto scatter = [](Model& model, Moves moves) {
    return model.ScatterFromTrainers(MovesOf(moves));
  };
  bound.def("gather_to_trainers", Bind<kChange, Moves, Groups>(gather), "moves"_a, "groups"_a)
      .def("scatter_from_trainers", Bind<kChange, Moves>(scatter), "moves"_a);
}

void BindState(nb::class_<SharedModel>& bound) {
  const auto read = [](Model& model, int tensor, std::byte* target, size_t count) {
    return model.ReadStateBytes(tensor, {target, count});
  };
  const auto write = [](Model& model, int tensor, std::byte* values, size_t count) {
    return model.WriteStateBytes(tensor, {values, count});
  };
  const auto succeed = [](SharedModel& self, SharedModel& earlier) {
    self.CallWith(earlier, [](Model& model, Model& other) {
      model.Succeed(other);
      return absl::OkStatus();
    });
  };
  const auto take = [](SharedModel& self, SharedModel& earlier,
                       const std::vector<std::pair<int, int>>& tensors) {
    self.CallWith(earlier,
                  [&](Model& model, Model& other) { return model.TakeState(other, tensors); });
  };
  bound
      .def("read_state_bytes", Bind<kRead, int, std::byte*, size_t>(read), "tensor"_a, "at"_a,
           "count"_a)
      .def("write_state_bytes", Bind<kChange, int, std::byte*, size_t>(write), "tensor"_a, "at"_a,
           "count"_a)
      .def("succeed", succeed, "earlier"_a)
      .def("take_state", take, "earlier"_a, "tensors"_a)
      .def("close", Bind<kControl>([](Model& model) { model.Withdraw(absl::OkStatus()); }));
}

}  // namespace

void BindTransfers(nb::module_& module, nb::class_<SharedModel>& bound) {
  BindGradients(module, bound);
  BindRoutes(module, bound);
  BindState(bound);
}

}  // namespace shardkeep
