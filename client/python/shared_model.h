// What the parts of shardkeep._native share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "client/python/heap.h"
#include "client/session.h"

namespace shardkeep {

namespace nb = nanobind;

inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  // Otherwise a signal handler has raised, which is what ended the wait.
  if (PyErr_Occurred() == nullptr) {
    const nb::object error = nb::module_::import_("shardkeep.errors")
                                 .attr("from_status")(absl::StatusCodeToString(status.code()),
                                                      std::string(status.message()));
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
  throw nb::python_error();
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

template <typename Call>
auto WithoutGil(const Call& call) {
  const nb::gil_scoped_release release;
  return call();
}

// Tensors come by address, since DLPack would cost more than many of these calls do.
template <typename T = void>
T* At(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline bool HandleSignals() {
  const nb::gil_scoped_acquire acquire;
  return PyErr_CheckSignals() != 0;
}

// Makes a Model safe for Python's threads, and lets it hold Python's gradients.
class SharedModel {
 public:
  SharedModel(std::unique_ptr<Model> model, const Session& session)
      : dlpack_device(session.device() == "cuda" ? nb::device::cuda::value
                                                 : nb::device::cpu::value),
        device_index(session.device_index()),
        model_(std::move(model)) {}
  ~SharedModel() {
    model_ = nullptr;
    for (PyObject* object : released_) Py_DECREF(object);
  }

  // The lock is only ever awaited without the GIL, so the two cannot deadlock.
  template <typename Call>
  auto With(const Call& call) {
    std::vector<PyObject*> released;
    auto result = WithoutGil([&] {
      const std::lock_guard lock(mutex_);
      auto value = call(*model_);
      released.swap(released_);
      return value;
    });
    for (PyObject* object : released) Py_DECREF(object);
    return Check(std::move(result));
  }

  // The model lets go of gradients without the GIL, so their release is put off until With returns.
  std::shared_ptr<const void> Hold(nb::object owner) {
    return std::shared_ptr<PyObject>(owner.release().ptr(),
                                     [this](PyObject* object) { released_.push_back(object); });
  }

  const int dlpack_device;
  const int device_index;
  HeapWatch heap;  // Only within With.

 private:
  std::recursive_mutex mutex_;  // A signal handler may read weights in the middle of a wait.
  std::vector<PyObject*> released_;
  std::unique_ptr<Model> model_;
};

// Binds a method of Model that returns a Status, or a StatusOr of something Python can take.
template <typename... Arguments, typename Method>
auto Bind(Method method) {
  return [method](SharedModel& self, Arguments... arguments) {
    return self.With([&](Model& model) { return (model.*method)(arguments...); });
  };
}

template <typename Value>
auto BindGetter(Value (Model::*method)() const) {
  return [method](SharedModel& self) {
    return self.With([&](Model& model) { return absl::StatusOr<Value>((model.*method)()); });
  };
}

// Binds a call that cannot fail.
template <typename... Arguments, typename Call>
auto BindInfallible(Call call) {
  return [call](SharedModel& self, Arguments... arguments) {
    self.With([&](Model& model) {
      call(model, arguments...);
      return absl::OkStatus();
    });
  };
}

// The calls that commit, save, load and resume.
void BindCommits(nb::module_& module, nb::class_<SharedModel>& bound);
void BindMeshes(nb::module_& module, nb::class_<Session>& bound);

}  // namespace shardkeep
