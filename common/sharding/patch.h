// Finds the units of a run that have changed, and encodes their new values. A unit has 1, 2 or 4
// bytes. Values are compared by their bits.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/v1/feed.pb.h"

namespace shardkeep {

// The words of a bitmap with one bit for each of so many units.
constexpr int64_t BitmapWords(int64_t units) { return (units + 63) / 64; }

// Sets the bit of each unit that differs, and clears the others.
void MarkChanges(std::span<const std::byte> before, std::span<const std::byte> after, int unit,
                 std::span<uint64_t> changed);

v1::Patch WholePatch(std::span<const std::byte> values);
// Returns the changed units, or the whole run if that is shorter. Bytes are sent all or not at all,
// since they may be parts of elements.
v1::Patch PatchOf(std::span<const std::byte> values, int unit, std::span<const uint64_t> changed);

// Checks that the patch is for a run of that size.
absl::Status CheckPatch(const v1::Patch& patch, int64_t count, int unit);
// Returns the offset in the run of each unit that a valid patch has.
std::vector<int64_t> OffsetsIn(const v1::Patch& patch, int unit);

}  // namespace shardkeep
