// The header of the safetensors format: a length of 8 bytes, JSON, and then the tensors' bytes.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/sharding/manifest.h"

namespace shardkeep {

struct StoredTensor {
  std::string name;
  std::string dtype;  // Such as "F32".
  std::vector<int64_t> shape;
  int64_t bytes = 0;
  int64_t offset = 0;  // From the start of the file. Set by ReadHeader.
};

// The format's name for a type.
std::string StoredName(DType dtype);

// What goes before the bytes of these tensors, which must follow in this order. Some readers need
// the widest types to come first.
std::string WriteHeader(const std::vector<StoredTensor>& tensors);

// `read` fills a span from an offset of a file of `size` bytes.
absl::StatusOr<std::vector<StoredTensor>> ReadHeader(
    int64_t size, const std::function<absl::Status(int64_t, std::span<std::byte>)>& read);

// Returns how safetensors would describe a tensor that is not of DType::kByte.
StoredTensor AsStoredTensor(const TensorSpec& spec);

// Lists the model's buffers in a trainer's tracked state, under their names in the state dict.
// There are none unless that state is itself a safetensors file.
std::vector<StoredTensor> BuffersIn(const std::string& tracked);

}  // namespace shardkeep
