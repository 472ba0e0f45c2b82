// shardkeep._native binds the C++ client, whose calls client/session.h and client/model.h describe.
// The build generates the type stub from these bindings. The calls that a step makes for each
// tensor name their arguments with nb::sig, since nb::arg selects a slower dispatcher.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/unique_ptr.h>

#include "absl/synchronization/mutex.h"
#include "client/embedded/embedded.h"
#include "client/python/shared_model.h"
#include "common/base/paths.h"
#include "common/base/signals.h"
#include "common/sharding/footprint.h"
#include "common/status.h"
#include "common/version.h"

namespace shardkeep {
namespace {

// Returns the tensor's bytes in the arena, for DLPack. Wrapping and recovery map them with this.
// Returns some bytes of the arena as an array, which keeps the arena mapped.
auto ArrayOf(SharedModel& self, std::span<std::byte> bytes) {
  using Arena = std::shared_ptr<const void>;
  auto arena = std::make_unique<Arena>(self.Call<kControl>(std::mem_fn(&Model::arena)));
  const nb::capsule owner(arena.release(),
                          [](void* held) noexcept { delete static_cast<Arena*>(held); });
  return nb::ndarray<uint8_t, nb::ndim<1>>(bytes.data(), {bytes.size()}, owner, {},
                                           nb::dtype<uint8_t>(), self.dlpack_device,
                                           self.device_index);
}

auto WeightsOf(SharedModel& self, int tensor) {
  return ArrayOf(self, self.Call<kControl>([&](Model& model) { return model.Weights(tensor); }));
}

absl::StatusOr<std::vector<uintptr_t>> LendWeights(Model& model, const std::vector<int>& tensors,
                                                   Purpose purpose) {
  SK_ASSIGN_OR_RETURN(const auto lent, model.LendWeights(tensors, purpose));
  std::vector<uintptr_t> addresses(lent.size());
  std::ranges::transform(lent, addresses.begin(),
                         [](const std::byte* at) { return std::bit_cast<uintptr_t>(at); });
  return addresses;
}

absl::StatusOr<std::vector<double>> NormOfEach(Model& model, const std::vector<int>& tensors) {
  std::vector<double> norms;
  for (const int& tensor : tensors) {
    SK_ASSIGN_OR_RETURN(norms.emplace_back(), model.GradientNorm({&tensor, 1}));
  }
  return norms;
}

std::vector<double> GradientNorms(SharedModel& self, const std::vector<int>& tensors) {
  std::vector<double> norms =
      self.Call<kChange>([&](Model& model) { return NormOfEach(model, tensors); });
  norms.resize(tensors.size());  // In a discarded iteration they are all zero.
  return norms;
}

void InitSpec(ModelSpec* self, std::string name, Manifest tensors, const std::string& level,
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
}

void BindTypes(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("FLOAT32", DType::kFloat32)
      .value("BFLOAT16", DType::kBFloat16)
      .value("FLOAT16", DType::kFloat16)
      .value("BYTE", DType::kByte)
      .value("RAW", DType::kRaw)
      .value("STATE", DType::kState);
  module.def(
      "check_level", [](const std::string& level) { Check(ParseLevel(level)); }, "level"_a);
  using Shape = std::vector<int64_t>;
  const auto make_piece = [](TensorSpec& self, Shape whole, Shape origin) {
    self.portion = {std::move(whole), std::move(origin)};
  };
  nb::class_<TensorSpec>(module, "TensorSpec")
      .def(nb::init<std::string, Shape, DType, bool, Shape, std::vector<std::string>, bool>(),
           "name"_a, "shape"_a, "dtype"_a, "trainable"_a, "strides"_a, "aliases"_a, "whole"_a)
      .def("make_piece", make_piece, "whole"_a, "origin"_a)
      .def_rw("element_type", &TensorSpec::element_type)
      .def_rw("in_trainers", &TensorSpec::in_trainers);
  nb::class_<ModelSpec>(module, "ModelSpec")
      .def("__init__", InitSpec, "name"_a, "tensors"_a, "level"_a, "bucket_cap"_a.none(),
           "broadcast_groups"_a, "reduce_dtype"_a, "offload"_a, "moments"_a);
  nb::enum_<Purpose>(module, "Purpose")
      .value("FORWARD", Purpose::kForward)
      .value("BACKWARD", Purpose::kBackward)
      .value("OTHER", Purpose::kOther);
  nb::class_<TensorHistory>(module, "TensorHistory")
      .def(nb::init<std::string, int64_t, int>(), "optimizer"_a, "updates"_a, "moments"_a)
      .def_ro("optimizer", &TensorHistory::optimizer)
      .def_ro("updates", &TensorHistory::updates)
      .def_ro("moments", &TensorHistory::moments);
  module.attr("MASTER_WEIGHTS") = kMasterWeights;
  nb::class_<ParameterGroup>(module, "ParameterGroup")
      .def(nb::init<std::string, std::map<std::string, double>, std::vector<int>>(), "optimizer"_a,
           "options"_a, "tensors"_a);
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

auto ByKind(const Footprint::Bytes& bytes) {
  nb::typed<nb::dict, std::string, int> named;
  for (int kind = 0; kind < kMemoryKinds; ++kind) named[kMemoryNames[kind]] = bytes[kind];
  return named;
}

void BindFootprint(nb::module_& module) {
  nb::class_<Estimate>(module, "Footprint", "See common/sharding/footprint.h.")
      .def_prop_ro("device", [](const Estimate& self) { return ByKind(self.device); })
      .def_prop_ro("host", [](const Estimate& self) { return ByKind(self.host); })
      .def_ro("buckets", &Estimate::buckets)
      .def_ro("collectives", &Estimate::collectives)
      .def_ro("bytes_moved", &Estimate::bytes_moved)
      .def_ro("twin_transfers", &Estimate::twin_transfers);
  module.def("footprint", EstimateFor, "spec"_a, "members"_a, "shard_groups"_a, "device"_a,
             "kept"_a, "twin"_a);
}

void BindShards(nb::class_<SharedModel>& bound) {
  const auto read_state = [](Model& model, int tensor, int array, float* target, size_t count) {
    return model.ReadState(tensor, array, {target, count});
  };
  const auto write_state = [](Model& model, int tensor, int array, float* values, size_t count) {
    return model.WriteState(tensor, array, {values, count});
  };
  const auto arena_at = [](SharedModel& self, uintptr_t at, size_t bytes) {
    return ArrayOf(self, {As<std::byte*>(at), bytes});
  };
  bound
      .def("lend_weights", Bind<kRead, const std::vector<int>&, Purpose>(LendWeights),
           nb::sig("def lend_weights(self, tensors: list[int], purpose: Purpose, /) -> list[int]"))
      .def("arena_at", arena_at,
           nb::sig("def arena_at(self, at: int, count: int, /) -> typing.Any"))
      .def("read_weights", Bind<kRead, int, void*, Purpose>(&Model::ReadWeights),
           nb::sig("def read_weights(self, tensor: int, at: int, purpose: Purpose, /) -> None"))
      .def("write_weights", Bind<kChange, int, void*>(&Model::WriteWeights), "tensor"_a, "at"_a)
      .def("set_initial_masters", Bind<kControl, int, float*>(&Model::SetInitialMasters),
           "tensor"_a, "at"_a)
      .def("set_prefetch", Bind<kControl, bool>(&Model::SetPrefetch), "prefetch"_a)
      .def("share_bytes", Bind<kChange>(&Model::ShareBytes))
      .def("histories", Bind<kRead>(&Model::Histories))
      .def("reset_state", Bind<kChange, int, const TensorHistory&, bool>(&Model::ResetState),
           "tensor"_a, "history"_a, "on_all"_a)
      .def("read_state", Bind<kRead, int, int, float*, size_t>(read_state), "tensor"_a, "array"_a,
           "at"_a, "count"_a)
      .def("write_state", Bind<kChange, int, int, float*, size_t>(write_state), "tensor"_a,
           "array"_a, "at"_a, "count"_a);
}

void AddGradient(SharedModel& self, int tensor, uintptr_t at, DType dtype, nb::object owner) {
  Gradient gradient{As(at), dtype, self.Hold(std::move(owner))};
  self.Call<kChange>([&](Model& model) {
    self.heap.TrimIfGrown();
    return model.AddGradient(tensor, std::move(gradient));
  });
}

// A model and its fault handler refer to each other, which the garbage collector must see.
int TraverseModel(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<SharedModel>(self)->fault_handler.ptr());
  return 0;
}

int ClearModel(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<SharedModel>(self)->fault_handler = {};
  return 0;
}

void BindModel(nb::module_& module) {
  using Tensors = const std::vector<int>&;
  const auto await = [](Model& model, int tensor) { return model.Weights(tensor).status(); };
  const auto follow = [](Model& model, int tensor, void* stream) {
    return model.WeightsOnStream(tensor, stream).status();
  };
  const auto withdraw = [](Model& model, const std::string& cause, bool is_usage) {
    model.Withdraw(is_usage ? absl::InvalidArgumentError(cause) : absl::AbortedError(cause));
  };
  const auto start = [](Model& model) {
    TrimHeap();  // The original weights were just freed, and malloc would keep them.
    return model.Start();
  };
  const auto overlap = [](Model& model, bool reduce, bool send) {
    model.SetOverlap({reduce, send});
  };
  static const std::array<PyType_Slot, 3> slots = {
      {{Py_tp_traverse, reinterpret_cast<void*>(TraverseModel)},
       {Py_tp_clear, reinterpret_cast<void*>(ClearModel)},
       {0, nullptr}}};
  nb::class_<SharedModel> bound(module, "Model", nb::type_slots(slots.data()));
  BindShards(bound);
  BindCommits(module, bound);
  BindTransfers(module, bound);
  bound.def("weights", WeightsOf, nb::sig("def weights(self, tensor: int, /) -> typing.Any"))
      .def("parts", Bind<kControl>(&Model::parts))
      .def("members", Bind<kControl>(&Model::members))
      .def("member", Bind<kControl>(&Model::member))
      .def("buckets", Bind<kControl, int>(&Model::Buckets), "tensor"_a)
      .def("await_weights", Bind<kRead, int>(await),
           nb::sig("def await_weights(self, tensor: int, /) -> None"))
      .def("follow_weights", Bind<kRead, int, void*>(follow),
           nb::sig("def follow_weights(self, tensor: int, stream: int, /) -> None"))
      .def("weights_are_whole", Bind<kControl>(&Model::WeightsAreWhole))
      .def("start", Bind<kControl>(start))
      .def("withdraw", Bind<kControl, const std::string&, bool>(withdraw), "cause"_a, "is_usage"_a)
      .def("synchronize", Bind<kRead>(&Model::Synchronize))
      .def("add_gradient", AddGradient,
           nb::sig("def add_gradient(self, tensor: int, at: int, dtype: DType, owner: object, /) "
                   "-> None"))
      .def("end_backward", Bind<kChange>(&Model::EndBackward))
      .def("set_no_sync", Bind<kControl, bool>(&Model::SetNoSync), "no_sync"_a)
      .def("set_trainable", Bind<kControl, int, bool>(&Model::SetTrainable), "tensor"_a,
           "trainable"_a)
      .def("set_overlap", Bind<kControl, bool, bool>(overlap), "reduce"_a, "broadcast"_a)
      .def("gradient_norms", GradientNorms, "tensors"_a)
      .def("joint_gradient_norm", Bind<kChange, Tensors>(&Model::JointGradientNorm), "tensors"_a)
      .def("has_overflowed", Bind<kChange>(&Model::HasOverflowed))
      .def("tensors_with_gradients", Bind<kChange>(&Model::TensorsWithGradients))
      .def("clip_gradient_norm", Bind<kChange, Tensors, double>(&Model::ClipGradientNorm),
           "tensors"_a, "max_norm"_a)
      .def("scale_gradients", Bind<kChange, Tensors, double>(&Model::ScaleGradients), "tensors"_a,
           "factor"_a)
      .def("clamp_gradients", Bind<kChange, Tensors, double, double>(&Model::ClampGradients),
           "tensors"_a, "low"_a, "high"_a)
      .def("zero_gradients", Bind<kClear, Tensors>(&Model::ZeroGradients), "tensors"_a)
      .def("create_zero_gradients", Bind<kChange, Tensors>(&Model::CreateZeroGradients),
           "tensors"_a)
      .def("drop_gradients", Bind<kClear, Tensors>(&Model::DropGradients), "tensors"_a);
}

std::unique_ptr<SharedModel> OpenModel(Session& session, const ModelSpec& spec,
                                       const Arrangement& arrangement, uintptr_t stream) {
  return std::make_unique<SharedModel>(
      Check(WithoutGil([&] { return session.OpenPart(spec, arrangement, As(stream)); })), session);
}

bool KeepServing() {
  if (PythonHasEnded() || IsDying()) return !IsDying();
  const nb::gil_scoped_acquire acquire;
  try {
    return nb::cast<bool>(nb::module_::import_("shardkeep.session").attr("keep_serving")());
  } catch (const nb::python_error&) {
    return false;  // Ctrl-C, for example, ends the wait for the other ranks.
  }
}

void ReleaseMemory() {
  if (PythonHasEnded()) return;
  const nb::gil_scoped_acquire acquire;
  try {
    nb::module_::import_("shardkeep.session").attr("release_memory")();
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("giving the worker memory");
  }
}

std::unique_ptr<Session> Embed(int rank, int world_size, std::string job, std::string device,
                               int gpu, std::string coordinator, std::string first_host,
                               const std::function<std::string(const std::string&)>& share) {
  const auto share_address = [&](const std::string& address) -> absl::StatusOr<std::string> {
    const nb::gil_scoped_acquire acquire;
    try {
      return share(address);
    } catch (nb::python_error& error) {
      error.restore();  // Check raises it.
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
  const auto connect = [] {
    const SessionOptions options{.interrupted = HandleSignals, .release_memory = ReleaseMemory};
    return Check(WithoutGil([&] { return Session::Connect(options); }));
  };
  const auto record = [](Session& self, int64_t samples, int64_t tokens,
                         std::optional<double> loss) {
    Check(WithoutGil([&] { return self.Record(samples, tokens, loss); }));
  };
  const auto all_gather = [](Session& self, const nb::bytes& value, bool in_step) {
    std::string own(value.c_str(), value.size());
    return ToBytes(Check(WithoutGil([&] { return self.AllGather(std::move(own), in_step); })));
  };
  const auto end = [](Session& self, Ending ending, const std::string& reason) {
    // A failed save has been logged, and the process is failing already. Ctrl-C ends the wait.
    WithoutGil([&] { return self.End(ending, reason); }).IgnoreError();
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  };
  const auto end_at_exit = [](Session& self) {
    nb::find(self).release();  // It must outlive Python.
    EndAtExit(self);
  };
  nb::enum_<Ending>(module, "Ending")
      .value("FINISHED", Ending::kFinished)
      .value("CRASHED", Ending::kCrashed)
      .value("FAILED", Ending::kFailed);
  nb::class_<Session> bound(module, "Session");
  BindMeshes(module, bound);
  bound.def_static("connect", connect)
      .def_static("embed", Embed, "rank"_a, "world_size"_a, "job"_a, "device"_a, "gpu"_a,
                  "coordinator"_a, "first_host"_a, "share"_a)
      .def_prop_ro("device_index", &Session::device_index)
      .def_prop_ro("embedded", &Session::embedded)
      .def_prop_ro("kept_models", &Session::kept_models)
      .def_prop_ro("job", &Session::job)
      .def_prop_ro("coordinator", &Session::coordinator)
      .def_prop_ro("device", &Session::device)
      .def_prop_ro("rank", &Session::rank)
      .def_prop_ro("world_size", &Session::world_size)
      .def("open", OpenModel, "spec"_a, "arrangement"_a, "stream"_a)
      .def("record", record, "samples"_a, "tokens"_a, "loss"_a.none())
      .def("stats", [](Session& self) { return Check(WithoutGil([&] { return self.Stats(); })); })
      .def("all_gather", all_gather, "value"_a, "in_step"_a)
      .def_prop_rw("all_gather_count", &Session::all_gather_count, &Session::SetAllGatherCount,
                   nb::call_guard<nb::gil_scoped_release>())
      .def("guard_against_signals", GuardAgainstSignals, "handles_sigterm"_a)
      .def_static("note_loop_end", NoteLoopEnd, "early"_a)
      .def("end", end, "ending"_a, "reason"_a)
      .def("end_at_exit", end_at_exit);
  module.def("whole_path", [](const std::string& path) { return Check(WholePath(path)); });
  module.def("fail_at_exit", &FailAtExit);
  module.def("stop_signals", [] { return std::vector(kStopSignals.begin(), kStopSignals.end()); });
  module.attr("DUMP_STACKS_SIGNAL") = DumpStacksSignal();
}

}  // namespace
}  // namespace shardkeep

NB_MODULE(_native, module) {
  // The frameworks' objects refer to models until the process ends, which is not a leak.
  nanobind::set_leak_warnings(false);
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  module.attr("__version__") = shardkeep::kVersion;
  shardkeep::BindTypes(module);
  shardkeep::BindFootprint(module);
  shardkeep::BindModel(module);
  shardkeep::BindSession(module);
  shardkeep::BindFeed(module);
}
