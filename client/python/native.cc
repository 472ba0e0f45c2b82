// shardkeep._native: the C++ client for Python. shardkeep/_native.pyi has the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "absl/synchronization/mutex.h"
#include "client/embedded/embedded.h"
#include "client/python/shared_model.h"
#include "common/sharding/footprint.h"
#include "common/status.h"
#include "common/version.h"

namespace shardkeep {
namespace {

auto WeightsOf(SharedModel& self, int tensor) {
  using Arena = std::shared_ptr<const void>;
  auto arena = std::make_unique<Arena>();
  const std::span<std::byte> bytes = self.With([&](Model& model) {
    *arena = model.arena();
    return model.Weights(tensor);
  });
  const nb::capsule owner(arena.release(),
                          [](void* held) noexcept { delete static_cast<Arena*>(held); });
  return nb::ndarray<uint8_t, nb::ndim<1>>(bytes.data(), {bytes.size()}, owner, {},
                                           nb::dtype<uint8_t>(), self.dlpack_device,
                                           self.device_index);
}

absl::StatusOr<std::vector<double>> NormOfEach(Model& model, const std::vector<int>& tensors) {
  std::vector<double> norms;
  for (const int& tensor : tensors) {
    SK_ASSIGN_OR_RETURN(norms.emplace_back(), model.GradientNorm({&tensor, 1}));
  }
  return norms;
}

void BindTypes(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("FLOAT32", DType::kFloat32)
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT16", DType::kFloat16)
      .value("BYTE", DType::kByte);
  using Shape = std::vector<int64_t>;
  nb::class_<TensorSpec>(module, "TensorSpec")
      .def(nb::init<std::string, Shape, DType, bool, Shape, std::vector<std::string>, bool>())
      .def("make_piece", [](TensorSpec& self, Shape whole, Shape origin) {
        self.portion = {std::move(whole), std::move(origin)};
      });
  nb::class_<ModelSpec>(module, "ModelSpec")
      .def(
          "__init__",
          [](ModelSpec* self, std::string name, Manifest tensors, const std::string& level,
             std::optional<int64_t> bucket_cap, int broadcast_groups, DType reduce_dtype,
             bool offload, int moments) {
            new (self) ModelSpec{.name = std::move(name),
                                 .tensors = std::move(tensors),
                                 .level = Check(ParseLevel(level)),
                                 .bucket_cap = bucket_cap.value_or(kNoBucketCap),
                                 .broadcast_groups = broadcast_groups,
                                 .reduce_dtype = reduce_dtype,
                                 .offload = offload,
                                 .moments = moments};
          },
          nb::arg("name"), nb::arg("tensors"), nb::arg("level"), nb::arg("bucket_cap").none(),
          nb::arg("broadcast_groups"), nb::arg("reduce_dtype"), nb::arg("offload"),
          nb::arg("moments"));
  nb::enum_<Purpose>(module, "Purpose")
      .value("FORWARD", Purpose::kForward)
      .value("BACKWARD", Purpose::kBackward)
      .value("OTHER", Purpose::kOther);
  nb::class_<TensorHistory>(module, "TensorHistory")
      .def(nb::init<std::string, int64_t, int>())
      .def_ro("optimizer", &TensorHistory::optimizer)
      .def_ro("updates", &TensorHistory::updates)
      .def_ro("moments", &TensorHistory::moments);
  module.attr("MASTER_WEIGHTS") = kMasterWeights;
  nb::class_<ParameterGroup>(module, "ParameterGroup")
      .def(nb::init<std::string, std::map<std::string, double>, std::vector<int>>());
  nb::class_<StageStats>(module, "StageStats")
      .def_ro("name", &StageStats::name)
      .def_ro("busy_seconds", &StageStats::busy_seconds)
      .def_ro("exposed_seconds", &StageStats::exposed_seconds)
      .def_ro("peer_wait_seconds", &StageStats::peer_wait_seconds)
      .def_ro("bytes", &StageStats::bytes);
}

struct Estimate : Footprint {
  int buckets;
};

Estimate EstimateFor(ModelSpec spec, int members, int shard_groups, const std::string& device,
                     bool kept, bool twin) {
  spec.device = device == NameOf(DeviceKind::kCpu) ? DeviceKind::kCpu : DeviceKind::kCuda;
  spec.shard_groups = shard_groups;
  const Plan plan = Check(Plan::Make(spec, members));
  return {FootprintOf(plan, {spec.moments, kept, twin}), plan.bucket_count()};
}

nb::dict ByKind(const Footprint::Bytes& bytes) {
  nb::dict named;
  for (int kind = 0; kind < kMemoryKinds; ++kind) named[kMemoryNames[kind]] = bytes[kind];
  return named;
}

void BindFootprint(nb::module_& module) {
  nb::class_<Estimate>(module, "Footprint")
      .def_prop_ro("device", [](const Estimate& self) { return ByKind(self.device); })
      .def_prop_ro("host", [](const Estimate& self) { return ByKind(self.host); })
      .def_ro("buckets", &Estimate::buckets)
      .def_ro("collectives", &Estimate::collectives)
      .def_ro("bytes_moved", &Estimate::bytes_moved)
      .def_ro("twin_transfers", &Estimate::twin_transfers);
  module.def("footprint", EstimateFor);
}

void BindShards(nb::class_<SharedModel>& bound) {
  bound
      .def("read_weights",
           [](SharedModel& self, int tensor, uintptr_t address, Purpose purpose) {
             self.With(
                 [&](Model& model) { return model.ReadWeights(tensor, At(address), purpose); });
           })
      .def("write_weights",
           [](SharedModel& self, int tensor, uintptr_t address) {
             self.With([&](Model& model) { return model.WriteWeights(tensor, At(address)); });
           })
      .def("set_initial_masters",
           [](SharedModel& self, int tensor, uintptr_t address) {
             self.With(
                 [&](Model& model) { return model.SetInitialMasters(tensor, At<float>(address)); });
           })
      .def("set_prefetch", BindInfallible<bool>(std::mem_fn(&Model::SetPrefetch)))
      .def("share_bytes", Bind<>(&Model::ShareBytes))
      .def("histories", Bind<>(&Model::Histories))
      .def("reset_state", Bind<int, const TensorHistory&, bool>(&Model::ResetState))
      .def("read_state",
           [](SharedModel& self, int tensor, int array, uintptr_t address, size_t count) {
             self.With([&](Model& model) {
               return model.ReadState(tensor, array, {At<float>(address), count});
             });
           })
      .def("write_state",
           [](SharedModel& self, int tensor, int array, uintptr_t address, size_t count) {
             self.With([&](Model& model) {
               return model.WriteState(tensor, array, {At<float>(address), count});
             });
           });
}

void BindModel(nb::module_& module) {
  using Tensors = const std::vector<int>&;
  nb::class_<SharedModel> bound(module, "Model");
  BindShards(bound);
  BindCommits(module, bound);
  bound.def("weights", WeightsOf)
      .def("parts", BindGetter(&Model::parts))
      .def("buckets", Bind<int>(&Model::Buckets))
      .def("await_weights",
           [](SharedModel& self, int tensor) {
             self.With([&](Model& model) { return model.Weights(tensor).status(); });
           })
      .def("follow_weights",
           [](SharedModel& self, int tensor, uintptr_t stream) {
             self.With(
                 [&](Model& model) { return model.WeightsOnStream(tensor, At(stream)).status(); });
           })
      .def("weights_are_whole",
           [](SharedModel& self) {
             return self.With(
                 [](Model& model) { return absl::StatusOr<bool>(model.WeightsAreWhole()); });
           })
      .def("start",
           [](SharedModel& self) {
             self.With([](Model& model) {
               TrimHeap();  // It would keep much of what the original weights have left.
               return model.Start();
             });
           })
      .def("synchronize", Bind<>(&Model::Synchronize))
      .def("add_gradient",
           [](SharedModel& self, int tensor, uintptr_t address, DType dtype, nb::object owner) {
             Gradient gradient{At(address), dtype, self.Hold(std::move(owner))};
             self.With([&](Model& model) {
               self.heap.TrimIfGrown();
               return model.AddGradient(tensor, std::move(gradient));
             });
           })
      .def("end_backward", Bind<>(&Model::EndBackward))
      .def("set_no_sync", BindInfallible<bool>(std::mem_fn(&Model::SetNoSync)))
      .def("set_trainable", Bind<int, bool>(&Model::SetTrainable))
      .def("set_overlap", BindInfallible<bool, bool>([](Model& model, bool reduce, bool broadcast) {
             model.SetOverlap({reduce, broadcast});
           }))
      .def("gradient_norms",
           [](SharedModel& self, Tensors tensors) {
             return self.With([&](Model& model) { return NormOfEach(model, tensors); });
           })
      .def("joint_gradient_norm", Bind<Tensors>(&Model::JointGradientNorm))
      .def("has_overflowed", Bind<>(&Model::HasOverflowed))
      .def("tensors_with_gradients", Bind<>(&Model::TensorsWithGradients))
      .def("clip_gradient_norm", Bind<Tensors, double>(&Model::ClipGradientNorm))
      .def("scale_gradients", Bind<Tensors, double>(&Model::ScaleGradients))
      .def("clamp_gradients", Bind<Tensors, double, double>(&Model::ClampGradients))
      .def("zero_gradients", Bind<Tensors>(&Model::ZeroGradients))
      .def("drop_gradients", Bind<Tensors>(&Model::DropGradients));
}

std::unique_ptr<SharedModel> OpenModel(Session& session, const ModelSpec& spec,
                                       const Arrangement& arrangement, uintptr_t stream) {
  return std::make_unique<SharedModel>(
      Check(WithoutGil([&] { return session.OpenPart(spec, arrangement, At(stream)); })), session);
}

bool KeepServing() {
  const nb::gil_scoped_acquire acquire;
  try {
    return nb::cast<bool>(nb::module_::import_("shardkeep.session").attr("keep_serving")());
  } catch (const nb::python_error&) {
    return false;  // As for Ctrl-C.
  }
}

void ReleaseMemory() {
  const nb::gil_scoped_acquire acquire;
  try {
    nb::module_::import_("shardkeep.session").attr("release_memory")();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("giving the worker memory");
  }
}

std::unique_ptr<Session> Embed(int rank, int world_size, std::string job, std::string device,
                               int gpu, std::string coordinator, std::string first_host,
                               const nb::callable& share) {
  const auto share_address = [&](const std::string& address) -> absl::StatusOr<std::string> {
    const nb::gil_scoped_acquire acquire;
    try {
      return nb::cast<std::string>(share(address));
    } catch (nb::python_error& error) {
      error.restore();  // For Check to raise.
      return absl::CancelledError();
    }
  };
  const EmbeddedOptions options{rank,
                                world_size,
                                std::move(job),
                                std::move(device),
                                gpu < 0 ? std::nullopt : std::optional(gpu),
                                std::move(coordinator),
                                std::move(first_host),
                                share_address,
                                HandleSignals,
                                KeepServing,
                                ReleaseMemory};
  return Check(WithoutGil([&] { return ConnectEmbedded(options); }));
}

void BindSession(nb::module_& module) {
  nb::class_<Session> bound(module, "Session");
  BindMeshes(module, bound);
  bound
      .def_static("connect",
                  [] {
                    return Check(WithoutGil([] {
                      return Session::Connect(
                          {.interrupted = HandleSignals, .release_memory = ReleaseMemory});
                    }));
                  })
      .def_static("embed", Embed)
      .def_prop_ro("device_index", &Session::device_index)
      .def_prop_ro("job", &Session::job)
      .def_prop_ro("device", &Session::device)
      .def_prop_ro("rank", &Session::rank)
      .def_prop_ro("world_size", &Session::world_size)
      .def("open", OpenModel)
      .def(
          "record",
          [](Session& session, int64_t samples, int64_t tokens, std::optional<double> loss) {
            Check(WithoutGil([&] { return session.Record(samples, tokens, loss); }));
          },
          nb::arg("samples"), nb::arg("tokens"), nb::arg("loss").none())
      .def("stats",
           [](Session& session) { return Check(WithoutGil([&] { return session.Stats(); })); })
      .def("all_gather",
           [](Session& session, const nb::bytes& value, bool in_step) {
             std::string own(value.c_str(), value.size());
             nb::list values;
             for (const std::string& other :
                  Check(WithoutGil([&] { return session.AllGather(std::move(own), in_step); }))) {
               values.append(nb::bytes(other.data(), other.size()));
             }
             return values;
           })
      .def("abandon", &Session::Abandon, nb::call_guard<nb::gil_scoped_release>())
      .def("close", &Session::Close, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace shardkeep

NB_MODULE(_native, module) {
  // Models stay referenced from the frameworks' own objects until the process ends.
  nanobind::set_leak_warnings(false);
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  module.attr("__version__") = shardkeep::kVersion;
  module.def("check_level",
             [](const std::string& level) { shardkeep::Check(shardkeep::ParseLevel(level)); });
  shardkeep::BindTypes(module);
  shardkeep::BindFootprint(module);
  shardkeep::BindModel(module);
  shardkeep::BindSession(module);
}
