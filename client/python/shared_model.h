// Helpers that the sources of shardkeep._native share, and the thread-safe wrapper of a Model.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <bit>
#include <functional>
#include <mutex>
#include <utility>

#include "client/python/exit_guard.h"
#include "client/python/heap.h"
#include "client/session.h"

namespace shardkeep {

namespace nb = nanobind;
using nb::literals::operator""_a;
using enum Access;

// Raises a failure as a Python exception. The overloads below return the value of a success.
inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  // The session has been ended because of a signal, and a traceback would only distract from that.
  for (const nb::gil_scoped_release release; IsDying();) pause();
  // If an exception is pending, a signal handler has raised it, and that is what ended the wait.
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

template <typename T>
T Check(T value) {
  return value;
}

template <typename Call>
auto WithoutGil(const Call& call) {
  const nb::gil_scoped_release release;
  return call();
}

// Python passes tensors and streams by address, since DLPack would cost more than many calls do.
template <typename T>
using FromPython = std::conditional_t<std::is_pointer_v<T>, uintptr_t, T>;

template <typename T = void*>
T As(FromPython<T> value) {
  if constexpr (std::is_pointer_v<T>) {
    return std::bit_cast<T>(value);
  } else {
    return value;
  }
}

inline std::vector<nb::bytes> ToBytes(const std::vector<std::string>& strings) {
  std::vector<nb::bytes> values;
  values.reserve(strings.size());
  for (const std::string& string : strings) values.emplace_back(string.data(), string.size());
  return values;
}

// Runs Python's signal handlers, and returns whether one has raised an exception.
inline bool HandleSignals() {
  if (PythonHasEnded() || IsDying()) return false;
  const nb::gil_scoped_acquire acquire;
  return PyErr_CheckSignals() != 0;
}

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }

template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Makes a Model safe to use from several Python threads, lets it own Python's gradient tensors, and
// hides the faults of a kept model. The only way to the model is Call, which must be told the kind
// of access, so no binding can bypass recovery.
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

  // Runs `call` on the model once the trainer's machine admits it, and returns its value or raises
  // its error. A call that is ignored returns zero, false or an empty list.
  template <Access kAccess, typename Function>
  auto Call(const Function& call) {
    if constexpr (kAccess == Access::kControl) {
      return Check(Locked(call));
    } else {
      using Result = std::invoke_result_t<Function, Model&>;
      using Value = decltype(Check(std::declval<Result>()));
      const bool hiding = fault_handler.is_valid();
      if (kAccess == Access::kRead && holds_update) fault_handler.attr("commit_deferred")();
      while (true) {
        Result result;
        const Admission admission = Locked([&](Model& model) {
          const Admission before = hiding ? model.Admit(kAccess) : Admission::kProceed;
          if (before != Admission::kProceed) return before;
          result = call(model);
          const bool hidden = hiding && absl::IsAborted(StatusOf(result)) && model.interrupted();
          return hidden ? model.Admit(kAccess) : Admission::kProceed;
        });
        if (admission == Admission::kProceed) return Check(std::move(result));
        if (admission == Admission::kIgnore) return Value();
        fault_handler.attr(admission == Admission::kCommitFirst ? "commit_deferred" : "recover")();
      }
    }
  }

  // Runs `call` on this model and another, neither of which is kept.
  template <typename Function>
  void CallWith(SharedModel& other, const Function& call) {
    Check(Locked([&](Model& model) {
      const std::lock_guard lock(other.mutex_);
      return call(model, *other.model_);
    }));
  }

  // Turns a Python object into a Gradient's owner. The model releases owners without the GIL, so
  // the reference is dropped later, when Locked returns.
  std::shared_ptr<const void> Hold(nb::object owner) {
    return std::shared_ptr<PyObject>(owner.release().ptr(),
                                     [this](PyObject* object) { released_.push_back(object); });
  }

  const int dlpack_device;
  const int device_index;
  HeapWatch heap;  // Use it only inside Call.
  // The model's `Keeping`, once it is kept. Until then faults are raised.
  nb::object fault_handler;
  // Whether that holds back an optimizer's update for those of others. A read commits it first.
  bool holds_update = false;

 private:
  // Runs `call` without the GIL. No thread holds the GIL while it waits for the lock, so the two
  // cannot deadlock.
  template <typename Function>
  auto Locked(const Function& call) {
    std::vector<PyObject*> released;
    auto result = WithoutGil([&] {
      const std::lock_guard lock(mutex_);
      auto value = call(*model_);
      released.swap(released_);
      return value;
    });
    for (PyObject* object : released) Py_DECREF(object);
    return result;
  }

  std::recursive_mutex mutex_;  // A signal handler may read weights in the middle of a wait.
  std::vector<PyObject*> released_;
  std::unique_ptr<Model> model_;
};

// Binds a method of Model, or a function that takes a Model first and then `Arguments`.
template <Access kAccess, typename... Arguments, typename Function>
auto Bind(Function call) {
  return [call](SharedModel& self, FromPython<Arguments>... arguments) {
    return self.Call<kAccess>([&](Model& model) {
      if constexpr (std::is_void_v<std::invoke_result_t<Function, Model&, Arguments...>>) {
        std::invoke(call, model, As<Arguments>(arguments)...);
        return absl::OkStatus();
      } else {
        return std::invoke(call, model, As<Arguments>(arguments)...);
      }
    });
  };
}

// Binds the calls that commit, save, load and resume.
void BindCommits(nb::module_& module, nb::class_<SharedModel>& bound);
void BindTransfers(nb::module_& module, nb::class_<SharedModel>& bound);
void BindFeed(nb::module_& module);
void BindMeshes(nb::module_& module, nb::class_<Session>& bound);

}  // namespace shardkeep
