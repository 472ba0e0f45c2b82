#include "client/feed/assembly.h"

#include <algorithm>
#include <map>

#include "absl/strings/strip.h"
#include "common/base/limits.h"
#include "common/sharding/patch.h"
#include "common/status.h"

namespace shardkeep {
namespace {

using Described = v1::FeedLayout::Tensor;

std::vector<int64_t> VectorOf(const google::protobuf::RepeatedField<int64_t>& field) {
  return {field.begin(), field.end()};
}

std::vector<std::string> NamesUnder(const std::string& prefix, const Described& tensor) {
  std::vector<std::string> names;
  const auto add = [&](absl::string_view name) {
    if (absl::ConsumePrefix(&name, prefix)) names.emplace_back(name);
  };
  add(tensor.name());
  std::ranges::for_each(tensor.aliases(), add);
  return names;
}

}  // namespace

absl::StatusOr<Assembly> Assembly::Make(std::span<const v1::PinResponse> pins,
                                        const std::string& prefix) {
  // Of a buffer that several members have, the first one's counts.
  std::map<std::tuple<bool, int, std::string>, const Described*> ordered;
  for (const v1::PinResponse& pin : pins) {
    for (const Described& tensor : pin.layout().tensors()) {
      ordered.emplace(std::tuple(tensor.buffer(), tensor.order(), tensor.name()), &tensor);
    }
  }
  Assembly assembly;
  std::map<std::string, std::pair<size_t, const Described*>> places;
  for (const auto& [key, tensor] : ordered) {
    std::vector<std::string> names = NamesUnder(prefix, *tensor);
    if (names.empty() || !places.try_emplace(tensor->name(), places.size(), tensor).second)
      continue;
    const Shape& shape = assembly.shapes_.emplace_back(
        Shape{tensor->unit(), Box::Of(VectorOf(tensor->extents())), VectorOf(tensor->strides())});
    assembly.tensors_.push_back({std::move(names), tensor->dtype(), VectorOf(tensor->shape()),
                                 shape.whole.elements() * shape.unit, tensor->buffer()});
  }
  for (int member = 0; member < std::ssize(pins); ++member) {
    const v1::FeedLayout& layout = pins[member].layout();
    for (int run = 0; run < layout.runs_size(); ++run) {
      SK_RETURN_IF_ERROR(
          CheckIndex("a run's tensor", layout.runs(run).tensor(), layout.tensors_size()));
      const Described& tensor = layout.tensors(layout.runs(run).tensor());
      const auto found = places.find(tensor.name());
      if (found == places.end() || (tensor.buffer() && found->second.second != &tensor)) continue;
      SK_RETURN_IF_ERROR(AddRun(assembly.shapes_[found->second.first], layout, {member, run}));
    }
  }
  for (const auto& [name, place] : places) {
    const Shape& shape = assembly.shapes_[place.first];
    int64_t lacking = shape.whole.elements();
    for (const Run& run : shape.runs) lacking -= run.count;
    if (lacking != 0) return Aborted("the members' runs do not make up \"", name, "\".");
  }
  return assembly;
}

absl::Status Assembly::AddRun(Shape& shape, const v1::FeedLayout& layout, Owners::RunId id) {
  const v1::FeedLayout::Run& run = layout.runs(id.run);
  const Described& tensor = layout.tensors(run.tensor());
  Box piece{VectorOf(tensor.piece_origin()), VectorOf(tensor.piece_extents())};
  if (piece.shape.empty()) piece = shape.whole;
  if (!piece.LiesIn(shape.whole.shape) || run.offset() < 0 || run.count() < 0 ||
      run.count() > piece.elements() - run.offset()) {
    return absl::InternalError("a worker has described a run outside \"" + tensor.name() + "\".");
  }
  shape.runs.push_back({std::move(piece), run.offset(), run.count()});
  shape.ids.push_back(id);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<TensorUpdate>> Assembly::Join(
    int tensor, std::span<const v1::Patch> patches) const {
  const auto& [unit, whole, strides, runs, ids] = shapes_[tensor];
  for (size_t at = 0; at < runs.size(); ++at) {
    SK_RETURN_IF_ERROR(CheckPatch(patches[at], runs[at].count, unit));
  }
  TensorUpdate update{.tensor = tensor};
  if (std::ranges::all_of(patches, &v1::Patch::whole)) {
    update.values.resize(tensors_[tensor].bytes);
    for (size_t at = 0; at < runs.size(); ++at) {
      const auto& [piece, offset, count] = runs[at];
      for (const Box::Run& row : piece.RunsIn(whole, offset, offset + count)) {
        std::copy_n(&patches[at].values()[(row.inner - offset) * unit], row.count * unit,
                    &update.values[row.outer * unit]);
      }
    }
    update.values = RowMajor(whole.shape, strides, std::move(update.values));
    return update;
  }
  std::vector<int64_t>& indices = update.indices.emplace();
  for (size_t at = 0; at < runs.size(); ++at) {
    if (unit == 1 && !patches[at].values().empty()) return std::nullopt;
    std::vector<int64_t> offsets = OffsetsIn(patches[at], unit);
    for (int64_t& offset : offsets) offset += runs[at].offset;
    if (const Box& piece = runs[at].piece; piece != whole) {
      for (int64_t& offset : offsets) offset = piece.OffsetIn(whole, offset);
    } else if (!IsRowMajor(whole.shape, strides)) {
      for (int64_t& offset : offsets) offset = RowMajorIndex(whole.shape, strides, offset);
    }
    indices.insert(indices.end(), offsets.begin(), offsets.end());
    update.values += patches[at].values();
  }
  return update;
}

}  // namespace shardkeep
