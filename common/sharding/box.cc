#include "common/sharding/box.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace shardkeep {

int64_t Box::OffsetIn(const Box& outer, int64_t element) const {
  int64_t offset = 0;
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    offset += (origin[axis] - outer.origin[axis] + element % shape[axis]) * stride;
    element /= shape[axis];
    stride *= outer.shape[axis];
  }
  return offset;
}

int64_t Box::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

bool Box::LiesIn(const std::vector<int64_t>& whole) const {
  if (origin.size() != whole.size() || shape.size() != whole.size()) return false;
  for (size_t axis = 0; axis < whole.size(); ++axis) {
    if (origin[axis] < 0 || shape[axis] < 0 || origin[axis] > whole[axis] - shape[axis]) {
      return false;
    }
  }
  return true;
}

Box Box::Intersect(const Box& other) const {
  Box common = *this;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t end =
        std::min(origin[axis] + shape[axis], other.origin[axis] + other.shape[axis]);
    common.origin[axis] = std::max(origin[axis], other.origin[axis]);
    common.shape[axis] = std::max<int64_t>(end - common.origin[axis], 0);
  }
  return common;
}

Box Box::Cut(int axis, int64_t index, int64_t count) const {
  const int64_t size = (shape[axis] + count - 1) / count;
  const int64_t begin = std::min(index * size, shape[axis]);
  Box piece = *this;
  piece.origin[axis] += begin;
  piece.shape[axis] = std::min(size, shape[axis] - begin);
  return piece;
}

std::vector<Box::Run> Box::RunsIn(const Box& outer, int64_t begin, int64_t end) const {
  int64_t row = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    row *= shape[axis];
    if (shape[axis] != outer.shape[axis]) break;
  }
  std::vector<Run> runs;
  for (int64_t at = begin; at < end; at += runs.back().count) {
    runs.push_back({at, OffsetIn(outer, at), std::min(row - at % row, end - at)});
  }
  return runs;
}

int64_t Box::CountBefore(const Box& outer, int64_t offset) const {
  int64_t low = 0;
  for (int64_t high = elements(); low < high;) {
    const int64_t middle = std::midpoint(low, high);
    OffsetIn(outer, middle) < offset ? low = middle + 1 : high = middle;
  }
  return low;
}

bool Tile(const std::vector<Box>& boxes, const std::vector<int64_t>& whole) {
  int64_t elements = 0;
  for (auto box = boxes.begin(); box != boxes.end(); ++box) {
    const auto overlaps = [&](const Box& other) { return box->Intersect(other).elements() > 0; };
    if (!box->LiesIn(whole) || std::any_of(boxes.begin(), box, overlaps)) return false;
    elements += box->elements();
  }
  return elements == Box::Of(whole).elements();
}

bool IsRowMajor(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  int64_t stride = 1;
  for (size_t axis = strides.size(); axis-- > 0; stride *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != stride) return false;
  }
  return true;
}

int64_t RowMajorIndex(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
                      int64_t offset) {
  if (strides.empty()) return offset;
  int64_t index = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) index = index * shape[axis] + offset / strides[axis] % shape[axis];
  }
  return index;
}

std::string RowMajor(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
                     std::string values) {
  if (values.empty() || IsRowMajor(shape, strides)) return values;
  const int64_t elements = Box::Of(shape).elements();
  const int64_t width = std::ssize(values) / elements;
  std::string ordered(values.size(), '\0');
  for (int64_t offset = 0; offset < elements; ++offset) {
    std::copy_n(&values[offset * width], width,
                &ordered[RowMajorIndex(shape, strides, offset) * width]);
  }
  return ordered;
}

}  // namespace shardkeep
