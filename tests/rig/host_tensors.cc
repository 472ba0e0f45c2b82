#include "tests/rig/host_tensors.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "tests/rig/streams.h"

namespace shardkeep::rig {
namespace {

c10::Storage HostStorage(size_t bytes) {
  return c10::Storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                      c10::GetCPUAllocator(), /*resizable=*/true);
}

}  // namespace

Place::Place(const at::Tensor& tensor)
    : data(tensor.const_data_ptr()),
      bytes(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())),
      sizes(tensor.sizes().vec()),
      strides(tensor.strides().vec()),
      dtype(tensor.scalar_type()),
      conjugated(tensor.is_conj()),
      negated(tensor.is_neg()) {}

at::Tensor Place::Alias() const {
  if (bytes == 0) return Over(HostStorage(0));
  return Over({c10::Storage::use_byte_size_t(), bytes,
               c10::DataPtr(gpu::Resolve(data, bytes), c10::Device(c10::kCPU))});
}

at::Tensor Place::Dummy() const {
  // Most operators take these: 0 is a valid index, and 1 a valid probability and divisor.
  const int value = c10::isIntegralType(dtype, /*includeBool=*/false) ? 0 : 1;
  at::Tensor dummy = Over(HostStorage(bytes));
  dummy.as_strided({static_cast<int64_t>(bytes / dummy.itemsize())}, {1}).fill_(value);
  return dummy;
}

at::Tensor Place::Download() const {
  const c10::Storage storage = HostStorage(bytes);
  if (bytes > 0) {
    gpu::Launch(CurrentStream(), "copy", [storage, source = data, count = bytes] {
      std::memcpy(storage.mutable_data(), gpu::Resolve(source, count), count);
    });
    gpu::Await(gpu::Record(CurrentStream()));
  }
  return Over(storage);
}

at::Tensor Place::Over(c10::Storage storage) const {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  tensor._set_conj(conjugated);
  tensor._set_neg(negated);
  return tensor;
}

}  // namespace shardkeep::rig
