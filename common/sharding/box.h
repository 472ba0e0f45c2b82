#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardkeep {

// A block of a tensor: a range of indices on each axis. Its own elements are counted row-major.
struct Box {
  static Box Of(const std::vector<int64_t>& shape) {
    return {std::vector<int64_t>(shape.size()), shape};
  }

  int64_t elements() const;
  bool LiesIn(const std::vector<int64_t>& whole) const;
  // Both must have the same number of axes. The result may be empty.
  Box Intersect(const Box& other) const;
  // The `index`th of `count` pieces along an axis. The size of a piece is rounded up, so the last
  // pieces may be smaller or empty.
  Box Cut(int axis, int64_t index, int64_t count) const;

  // Elements that follow one another both in a box and in one around it.
  struct Run {
    int64_t inner;  // The offset of the first, in each of the two.
    int64_t outer;
    int64_t count;
  };
  // The runs that hold this box's elements from `begin` to `end`, in order.
  std::vector<Run> RunsIn(const Box& outer, int64_t begin, int64_t end) const;
  // Where one of this box's elements lies in a box around it.
  int64_t OffsetIn(const Box& outer, int64_t element) const;
  // How many of this box's elements come before that offset in a box around it.
  int64_t CountBefore(const Box& outer, int64_t offset) const;

  bool operator==(const Box&) const = default;

  std::vector<int64_t> origin;
  std::vector<int64_t> shape;
};

// Whether boxes that lie in a tensor hold each of its elements once.
bool Tile(const std::vector<Box>& boxes, const std::vector<int64_t>& whole);

// These are for a dense tensor with any strides, where none mean row-major. The second turns an
// offset in its memory into a row-major index, and the third reorders all its values so.
bool IsRowMajor(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides);
int64_t RowMajorIndex(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
                      int64_t offset);
std::string RowMajor(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
                     std::string values);

}  // namespace shardkeep
