// A model's tensors, and the options that decide how they are sharded.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/base/limits.h"
#include "common/sharding/dtype.h"

namespace shardkeep {

// Where a piece lies in a tensor that is spread over a mesh. Both are row-major.
struct Portion {
  std::vector<int64_t> whole;   // The shape.
  std::vector<int64_t> origin;  // The index of the piece's first element. An empty one needs none.
};

struct TensorSpec {
  std::string name;
  std::vector<int64_t> shape;
  DType dtype = DType::kFloat32;
  // Whether gradients are expected at the start. Frozen tensors get buckets of their own, which
  // cost no communication until one of them has a gradient.
  bool trainable = true;
  // In elements. Empty means row-major. The layout must be dense: Shardkeep treats a tensor as a
  // run of elements in memory order, and needs only that all members mean the same by it.
  std::vector<int64_t> strides = {};
  // Further names of a tied tensor.
  std::vector<std::string> aliases = {};
  // Whether every member keeps all its weights also at level p_g_os.
  bool whole = false;
  // Set if all of the above describes only this member's piece.
  std::optional<Portion> portion = std::nullopt;
  // For DType::kRaw, the name that safetensors has for the real type, such as "I8". The last
  // dimension of `shape` is then the size of one real element, and is not part of the real shape.
  std::string element_type = {};
  // Whether an optimizer that runs in the trainers updates it. Such tensors get buckets of their
  // own, for which no moments are allocated.
  bool in_trainers = false;

  int64_t elements() const;
  // How many of the model's parameters it holds, which for buffers and state is none.
  int64_t parameters() const;
};

// In forward order. A tensor is known by its index here.
using Manifest = std::vector<TensorSpec>;

// The values are those of shardkeep.v1.Level.
enum class Level {
  kOs = 1,   // Optimizer state is sharded.
  kOsG = 2,  // Gradients are too.
  kPGOs = 3  // And so are weights.
};

absl::string_view NameOf(Level level);
absl::StatusOr<Level> ParseLevel(absl::string_view name);

// The values are those of shardkeep.v1.DeviceKind.
enum class DeviceKind { kCpu = 0, kCuda = 1 };

constexpr absl::string_view NameOf(DeviceKind kind) {
  return kind == DeviceKind::kCpu ? "cpu" : "cuda";
}

inline constexpr int64_t kNoBucketCap = kMaxElements;

// All that the members who average their gradients must agree on.
struct ModelSpec {
  std::string name = "model";
  Manifest tensors;
  Level level = Level::kOsG;
  // The most elements in a bucket, whose size is otherwise chosen for the device and the model.
  // Zero turns fusion off.
  int64_t bucket_cap = kNoBucketCap;
  // How many communicators share the broadcast.
  int broadcast_groups = 1;
  // Session::Open sets it to the worker's.
  DeviceKind device = DeviceKind::kCpu;
  // The type in which gradients travel. They are always summed in float32.
  DType reduce_dtype = DType::kFloat32;
  // Whether a GPU's optimizer state and update are on the host.
  bool offload = false;
  // How many arrays the optimizer will keep for each weight. Only checks for room depend on it.
  int moments = 2;
  // How many shard groups train these tensors. The session sets this field and the next.
  int shard_groups = 1;
  // Whether this is not a real model, and only holds the bytes that Session::Reshard sends.
  bool reshard_channel = false;
};

absl::Status ValidateTensor(const TensorSpec& tensor);
absl::Status Validate(const ModelSpec& spec);

// Finds the first difference in shape, dtype or memory order, and describes it for each tensor.
std::optional<std::pair<std::string, std::string>> StoredDifference(const TensorSpec& first,
                                                                    const TensorSpec& second);

// Fails with the first difference between two members' valid specs.
absl::Status CheckAgreement(int rank, const ModelSpec& spec, int other_rank,
                            const ModelSpec& other);

}  // namespace shardkeep
