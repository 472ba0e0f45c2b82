#include "common/sharding/manifest.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "common/sharding/box.h"
#include "common/status.h"

namespace shardkeep {
namespace {

template <typename T>
std::string Bracketed(const std::vector<T>& items) {
  return absl::StrCat("[", absl::StrJoin(items, ", "), "]");
}

// The axes that have more than one element, fastest first. Two dense layouts of one shape are the
// same exactly when these are.
std::vector<size_t> AxisOrder(const TensorSpec& tensor) {
  std::vector<size_t> axes;
  if (tensor.elements() == 0) return axes;
  for (size_t axis = tensor.shape.size(); axis-- > 0;) {
    if (tensor.shape[axis] > 1) axes.push_back(axis);
  }
  if (!tensor.strides.empty()) {
    std::stable_sort(axes.begin(), axes.end(),
                     [&](size_t a, size_t b) { return tensor.strides[a] < tensor.strides[b]; });
  }
  return axes;
}

absl::Status ValidateLayout(const TensorSpec& tensor) {
  SK_RETURN_IF_ERROR(
      CheckRange("the number of dimensions", std::ssize(tensor.shape), 0, kMaxDimensions));
  int64_t product = 1;
  for (const int64_t extent : tensor.shape) {
    if (extent < 0 || extent > kMaxElements / product) {
      return Invalid("the shape ", Bracketed(tensor.shape), " is negative or has more than ",
                     kMaxElements, " elements.");
    }
    product *= std::max<int64_t>(extent, 1);
  }
  if (tensor.strides.empty()) return absl::OkStatus();
  if (tensor.strides.size() != tensor.shape.size()) {
    return Invalid("there must be one stride for each dimension, or none.");
  }
  int64_t dense_stride = 1;
  for (const size_t axis : AxisOrder(tensor)) {
    if (tensor.strides[axis] != dense_stride) {
      return Invalid("the strides ", Bracketed(tensor.strides),
                     " leave gaps or overlap. Make the tensor contiguous.");
    }
    dense_stride *= tensor.shape[axis];
  }
  return absl::OkStatus();
}

absl::Status ValidatePortion(const TensorSpec& piece) {
  const auto& [whole, origin] = *piece.portion;
  SK_RETURN_IF_ERROR(ValidateLayout({.shape = whole}));
  const bool row_major = AxisOrder(piece) == AxisOrder({.shape = piece.shape});
  if (piece.elements() == 0 || (row_major && Box{origin, piece.shape}.LiesIn(whole))) {
    return absl::OkStatus();
  }
  return Invalid("its piece ", Bracketed(piece.shape), " at ", Bracketed(origin),
                 " must be row-major, and lie within ", Bracketed(whole), ".");
}

std::string NameOfPiece(const TensorSpec& tensor) {
  if (!tensor.portion) return "a plain tensor";
  return absl::StrCat("the piece at ", Bracketed(tensor.portion->origin), " of ",
                      Bracketed(tensor.portion->whole));
}

std::array<std::string, 8> Traits(const TensorSpec& tensor) {
  return {Bracketed(tensor.shape),
          tensor.dtype == DType::kRaw ? tensor.element_type : std::string(NameOf(tensor.dtype)),
          tensor.trainable ? "trainable" : "frozen",
          absl::StrCat("axes in memory order ", Bracketed(AxisOrder(tensor))),
          absl::StrCat("tied to ", Bracketed(tensor.aliases)),
          tensor.whole ? "kept whole" : "sharded",
          NameOfPiece(tensor),
          tensor.in_trainers ? "updated by the optimizer's own code" : "updated by the workers"};
}

std::string QuotedName(const Manifest& tensors, size_t index) {
  return index < tensors.size() ? absl::StrCat("\"", tensors[index].name, "\"") : "nothing";
}

}  // namespace

int64_t TensorSpec::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

int64_t TensorSpec::parameters() const {
  if (dtype == DType::kRaw) return elements() / std::max<int64_t>(shape.back(), 1);
  return IsFloat(dtype) ? elements() : 0;
}

absl::string_view NameOf(Level level) {
  if (level == Level::kOs) return "os";
  return level == Level::kOsG ? "os_g" : "p_g_os";
}

absl::StatusOr<Level> ParseLevel(absl::string_view name) {
  for (const Level level : {Level::kOs, Level::kOsG, Level::kPGOs}) {
    if (name == NameOf(level)) return level;
  }
  return Invalid("the level \"", name,
                 R"(" is unknown. Use "os" (stage 1), "os_g" (stage 2) or "p_g_os" (stage 3).)");
}

absl::Status ValidateTensor(const TensorSpec& tensor) {
  if (tensor.dtype < DType::kFloat32 || tensor.dtype > DType::kState) {
    return Invalid("the dtype is unknown. Use float32, bfloat16, float16 or byte.");
  }
  if (tensor.dtype == DType::kRaw) {
    SK_RETURN_IF_ERROR(CheckName("the type of its elements", tensor.element_type));
    if (tensor.shape.empty()) return Invalid("its shape must end with the size of an element.");
  }
  if (!IsFloat(tensor.dtype) && tensor.trainable) {
    return Invalid("bytes cannot be trained. Mark the tensor as not trainable.");
  }
  SK_RETURN_IF_ERROR(ValidateLayout(tensor));
  return tensor.portion ? ValidatePortion(tensor) : absl::OkStatus();
}

absl::Status Validate(const ModelSpec& spec) {
  SK_RETURN_IF_ERROR(CheckName("a model's name", spec.name));
  if (spec.level < Level::kOs || spec.level > Level::kPGOs) {
    return ParseLevel(absl::StrCat(static_cast<int>(spec.level))).status();
  }
  SK_RETURN_IF_ERROR(CheckRange("the kind of device", static_cast<int>(spec.device), 0, 1));
  if (spec.reduce_dtype < DType::kFloat32 || spec.reduce_dtype > DType::kFloat16) {
    return Invalid("reduce_dtype must be float32, bfloat16 or float16.");
  }
  SK_RETURN_IF_ERROR(CheckRange("the bucket size", spec.bucket_cap, 0, kMaxElements));
  SK_RETURN_IF_ERROR(CheckRange("broadcast_groups", spec.broadcast_groups, 1, kMaxBroadcastGroups));
  SK_RETURN_IF_ERROR(CheckRange("the number of moments", spec.moments, 0, 3));
  SK_RETURN_IF_ERROR(CheckRange("the number of shard groups", spec.shard_groups, 1, kMaxMembers));
  SK_RETURN_IF_ERROR(CheckRange("the number of tensors", std::ssize(spec.tensors), 1, kMaxTensors));
  std::set<absl::string_view> names;
  int64_t elements = 0;
  for (const TensorSpec& tensor : spec.tensors) {
    SK_RETURN_IF_ERROR(CheckRange("the length of a tensor's name", std::ssize(tensor.name), 1,
                                  kMaxTensorNameBytes));
    if (!names.insert(tensor.name).second) {
      return Invalid("two tensors are named \"", tensor.name, "\". Give each its own name.");
    }
    SK_RETURN_IF_ERROR(
        WithContext(absl::StrCat("tensor \"", tensor.name, "\""), ValidateTensor(tensor)));
    elements += tensor.elements();
  }
  return CheckRange("the number of elements in the model", elements, 1, kMaxElements);
}

std::optional<std::pair<std::string, std::string>> StoredDifference(const TensorSpec& first,
                                                                    const TensorSpec& second) {
  const auto ours = Traits(first);
  const auto theirs = Traits(second);
  for (const size_t trait : {0, 1, 3}) {  // Shape, dtype and memory order.
    if (ours[trait] != theirs[trait]) return std::pair(ours[trait], theirs[trait]);
  }
  return std::nullopt;
}

absl::Status CheckAgreement(int rank, const ModelSpec& spec, int other_rank,
                            const ModelSpec& other) {
  constexpr absl::string_view kSameModel = "Build the same model on every rank.";
  constexpr absl::string_view kSamePieces =
      "Pass a group of ranks that hold the same pieces, such as the mesh's data axis.";
  constexpr absl::string_view kSameOptions = "Pass the same options on every rank.";
  const auto compare = [&](absl::string_view topic, const auto& ours, const auto& theirs,
                           absl::string_view remedy) {
    if (ours == theirs) return absl::OkStatus();
    return Invalid("rank ", rank, " disagrees with rank ", other_rank, " on ", topic, ": ", ours,
                   " against ", theirs, ". ", remedy);
  };

  const auto cap_of = [](const ModelSpec& own) {
    return own.bucket_cap == kNoBucketCap ? "the default" : absl::StrCat(own.bucket_cap);
  };

  SK_RETURN_IF_ERROR(compare("the level", NameOf(spec.level), NameOf(other.level), kSameOptions));
  for (size_t i = 0; i < std::max(spec.tensors.size(), other.tensors.size()); ++i) {
    const std::string name = QuotedName(spec.tensors, i);
    SK_RETURN_IF_ERROR(
        compare(absl::StrCat("tensor ", i), name, QuotedName(other.tensors, i), kSameModel));
    const auto ours = Traits(spec.tensors[i]);
    const auto theirs = Traits(other.tensors[i]);
    for (size_t trait = 0; trait < ours.size(); ++trait) {
      SK_RETURN_IF_ERROR(compare(name, ours[trait], theirs[trait],
                                 spec.tensors[i].portion ? kSamePieces : kSameModel));
    }
  }
  SK_RETURN_IF_ERROR(compare("the model's name", spec.name, other.name, kSameOptions));
  SK_RETURN_IF_ERROR(
      compare("the device", NameOf(spec.device), NameOf(other.device), kSameOptions));
  SK_RETURN_IF_ERROR(
      compare("reduce_dtype", NameOf(spec.reduce_dtype), NameOf(other.reduce_dtype), kSameOptions));
  SK_RETURN_IF_ERROR(compare("offload", spec.offload, other.offload, kSameOptions));
  SK_RETURN_IF_ERROR(compare("the bucket size", cap_of(spec), cap_of(other), kSameOptions));
  return compare("broadcast_groups", spec.broadcast_groups, other.broadcast_groups, kSameOptions);
}

}  // namespace shardkeep
