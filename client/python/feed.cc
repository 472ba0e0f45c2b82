#include "client/feed.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include "client/python/shared_model.h"

namespace shardkeep {

void BindFeed(nb::module_& module) {
  using Text = const std::string&;
  const auto subscribe = [](Text coordinator, Text job, Text model, Text token_file,
                            double seconds) {
    const FeedOptions options{coordinator,  job, model, token_file, absl::Seconds(seconds),
                              HandleSignals};
    return Check(WithoutGil([&] { return Feed::Subscribe(options); }));
  };
  const auto pin = [](Feed& self, int64_t min_steps) {
    return Check(WithoutGil([&] { return self.Pin(min_steps); }));
  };
  // Returns each update's indices, if it has any, and its values.
  const auto read = [](Feed& self, int first, bool changes) {
    const Feed::Wanted wanted = changes ? Feed::Wanted::kChanges : Feed::Wanted::kAll;
    std::vector<std::tuple<std::optional<nb::bytearray>, nb::bytearray>> updates;
    for (TensorUpdate& given : Check(WithoutGil([&] { return self.Read(first, wanted); }))) {
      const TensorUpdate update = std::move(given);
      std::optional<nb::bytearray> indices;
      if (update.indices)
        indices.emplace(update.indices->data(), update.indices->size() * sizeof(int64_t));
      updates.emplace_back(indices, nb::bytearray(update.values.data(), update.values.size()));
    }
    return updates;
  };
  nb::class_<FeedTensor>(module, "FeedTensor")
      .def_ro("names", &FeedTensor::names)
      .def_ro("dtype", &FeedTensor::dtype)
      .def_ro("shape", &FeedTensor::shape);
  nb::class_<Feed>(module, "Feed")
      .def_static("subscribe", subscribe, "coordinator"_a, "job"_a, "model"_a, "token_file"_a,
                  "seconds"_a)
      .def("pin", pin, "min_steps"_a)
      .def("tensors", &Feed::tensors, nb::rv_policy::copy)
      .def("read", read, "first"_a, "changes"_a)
      .def("unpin", &Feed::Unpin, "keeps"_a, nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("has_buffers", &Feed::has_buffers)
      .def_prop_ro("bytes_received", &Feed::bytes_received);
}

}  // namespace shardkeep
