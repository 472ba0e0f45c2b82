#include "tests/rig/operators.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/TensorFactories.h>
#include <torch/library.h>

#include <cstring>
#include <set>

#include "tests/rig/allocator.h"
#include "tests/rig/host_tensors.h"
#include "tests/rig/kernels.h"
#include "tests/rig/streams.h"

namespace shardkeep::rig {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);

at::Tensor Fresh(at::Tensor tensor) {
  const at::Context& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory()) {
    at::native::fill_empty_deterministic_(tensor);
  }
  return tensor;
}

at::Tensor Empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return Fresh(at::detail::empty_generic(sizes, &DeviceMemory(), kDeviceKeys,
                                         c10::dtype_or_default(dtype), format));
}

at::Tensor EmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                        std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return Fresh(at::detail::empty_strided_generic(sizes, strides, &DeviceMemory(), kDeviceKeys,
                                                 c10::dtype_or_default(dtype)));
}

const at::Tensor& Resize(const at::Tensor& self, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  const size_t bytes =
      at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), self.storage_offset());
  if (self.sizes() != sizes) {
    if (bytes > self.storage().nbytes()) ResizeStorage(self.storage(), bytes);
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
}

// As with CUDA and memory that is not pinned, the host waits for a copy to it, and for a copy from
// it unless that is `non_blocking`.
at::Tensor& Copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  const PlainDispatch plain;
  const at::Tensor expanded = source.expand(self.sizes());
  if (self.numel() == 0) return self;
  if (self.is_cpu()) {
    self.copy_(Place(expanded).Download());
  } else if (source.is_cpu()) {
    gpu::Launch(CurrentStream(), "copy", [target = Place(self), values = source.clone()] {
      const PlainDispatch within;
      target.Alias().copy_(values);
    });
    if (!non_blocking) gpu::Await(gpu::Record(CurrentStream()));
  } else {
    gpu::Launch(CurrentStream(), "copy", [target = Place(self), values = Place(expanded)] {
      const PlainDispatch within;
      target.Alias().copy_(values.Alias());
    });
  }
  return self;
}

void RecordStream(at::Tensor& self, at::Stream stream) {
  DeviceMemory().recordStream(self.storage().data_ptr(), stream);
}

// Whether the CPU's kernel reads no element itself, and so serves any device.
bool IsPortable(const c10::FunctionSchema& schema) {
  const std::set<std::string> names = {"aten::is_set_to", "aten::native_dropout", "aten::set_"};
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  return names.contains(schema.name()) || std::ranges::any_of(schema.returns(), is_view);
}

void RunPortable(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(kHostKeys, stack);
}

}  // namespace

void ResizeStorage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "this storage cannot be resized.");
  c10::DataPtr memory = DeviceMemory().allocate(bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0) {
    gpu::Launch(CurrentStream(), "copy", [target = memory.get(), source = storage.data(), kept] {
      std::memcpy(gpu::Resolve(target, kept), gpu::Resolve(source, kept), kept);
    });
  }
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

void RegisterOperators() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                      __FILE__, __LINE__);
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("resize_", Resize);
  library.impl("copy_", Copy);
  library.impl("record_stream", RecordStream);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    // A convolution has one kernel for all devices, which chooses among those that it knows.
    const bool convolves =
        name.overload_name.empty() &&
        (name.name == "aten::convolution" || name.name == "aten::convolution_backward");
    if (!convolves && !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) continue;
    library.impl(c10::toString(name).c_str(),
                 IsPortable(op->schema())
                     ? torch::CppFunction::makeFromBoxedFunction<&RunPortable>()
                     : torch::CppFunction::makeFromBoxedFunction<&QueueKernel>());
  }
}

}  // namespace shardkeep::rig
