#include "client/python/shared_model.h"

namespace shardkeep {

void BindMeshes(nb::module_& module, nb::class_<Session>& bound) {
  using Ranks = std::vector<int>;
  using Shape = std::vector<int64_t>;
  nb::class_<Arrangement>(module, "Arrangement").def(nb::init<Ranks, Ranks, Ranks, Ranks>());
  nb::class_<Spread>(module, "Spread")
      .def_static("replicate", Spread::Replicate)
      .def_static("shard", Spread::Shard)
      .def_static("partial", Spread::Partial);
  nb::class_<Box>(module, "Box").def_ro("origin", &Box::origin).def_ro("shape", &Box::shape);
  nb::class_<Distribution>(module, "Distribution")
      .def(nb::init<Ranks, Ranks, std::vector<Spread>>())
      .def("piece_at", [](const Distribution& self, int place, const Shape& shape) {
        Check(self.Validate(static_cast<int>(shape.size()), std::numeric_limits<int>::max()));
        return self.PieceAt(place, shape);
      });
  nb::class_<Resharding>(module, "Resharding")
      .def(nb::init<Shape, DType, Distribution, Distribution, std::string, std::string>());
  bound.def("reshard", [](Session& session, const Resharding& resharding, uintptr_t source,
                          uintptr_t target, uintptr_t stream) {
    Check(WithoutGil(
        [&] { return session.Reshard(resharding, At(source), At(target), At(stream)); }));
  });
}

}  // namespace shardkeep
