#include "client/python/shared_model.h"

namespace shardkeep {

void BindMeshes(nb::module_& module, nb::class_<Session>& bound) {
  using Ranks = std::vector<int>;
  using Shape = std::vector<int64_t>;
  const auto piece_at = [](const Distribution& self, int place, const Shape& shape) {
    Check(self.Validate(static_cast<int>(shape.size()), std::numeric_limits<int>::max()));
    return self.PieceAt(place, shape);
  };
  const auto reshard = [](Session& self, const Resharding& what, uintptr_t source, uintptr_t target,
                          uintptr_t stream) {
    Check(WithoutGil([&] { return self.Reshard(what, As(source), As(target), As(stream)); }));
  };
  nb::class_<Arrangement>(module, "Arrangement")
      .def(nb::init<Ranks, Ranks, Ranks, Ranks>(), "group"_a, "dp_group"_a, "step_group"_a,
           "mesh_peers"_a);
  nb::class_<Spread>(module, "Spread")
      .def_static("replicate", Spread::Replicate)
      .def_static("shard", Spread::Shard, "axis"_a)
      .def_static("partial", Spread::Partial);
  nb::class_<Box>(module, "Box").def_ro("origin", &Box::origin).def_ro("shape", &Box::shape);
  nb::class_<Distribution>(module, "Distribution")
      .def(nb::init<Ranks, Ranks, std::vector<Spread>>(), "mesh_shape"_a, "ranks"_a, "spreads"_a)
      .def("piece_at", piece_at, "place"_a, "shape"_a);
  nb::class_<Resharding>(module, "Resharding")
      .def(nb::init<Shape, DType, Distribution, Distribution, std::string, std::string>(),
           "shape"_a, "dtype"_a, "source"_a, "target"_a, "remark"_a, "objection"_a);
  bound.def("reshard", reshard, "what"_a, "source"_a, "target"_a, "stream"_a);
}

}  // namespace shardkeep
