// How the CPU's kernels get at the rig's tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <vector>

namespace shardkeep::rig {

// While it lives, this thread's operators go straight to their kernels, whatever autograd, autocast
// or Python's modes were doing on it.
class PlainDispatch {
 private:
  const c10::InferenceMode without_autograd_;
  const c10::impl::ForceDispatchKeyGuard without_modes_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset | c10::autocast_dispatch_keyset};
};

// Where a tensor's elements lie. Like a real kernel's argument, it does not keep the memory alive.
struct Place {
  explicit Place(const at::Tensor& tensor);

  // Only within a kernel: returns a CPU tensor over the device's memory.
  at::Tensor Alias() const;
  // These two return a CPU tensor of this layout, with memory of its own. Its values are made up,
  // or are the device's, for which the host waits.
  at::Tensor Dummy() const;
  at::Tensor Download() const;

  const void* data;
  size_t bytes;  // From the first element to the end of the last.
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  at::ScalarType dtype;
  bool conjugated;
  bool negated;

 private:
  at::Tensor Over(c10::Storage storage) const;
};

}  // namespace shardkeep::rig
