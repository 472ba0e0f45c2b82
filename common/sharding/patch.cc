#include "common/sharding/patch.h"

#include <array>
#include <bit>
#include <cstring>
#include <numeric>

namespace shardkeep {
namespace {

constexpr size_t kUnitsPerWord = 64;
constexpr uint8_t kOnlySkips = 255;  // See Patch.gaps.

// The loops have fixed lengths and no branches, so that they are vectorised.
template <typename Unit>
uint64_t ChangesInWord(const std::byte* before, const std::byte* after) {
  std::array<uint8_t, kUnitsPerWord> differs;
  for (size_t i = 0; i < kUnitsPerWord; ++i) {
    Unit first;
    Unit second;
    std::memcpy(&first, before + i * sizeof(Unit), sizeof(Unit));
    std::memcpy(&second, after + i * sizeof(Unit), sizeof(Unit));
    differs[i] = first != second ? 1 : 0;
  }
  // A product with this has the lowest bit of each of eight bytes in its highest byte.
  constexpr uint64_t kGatherBits = 0x0102040810204080;
  const auto eights = std::bit_cast<std::array<uint64_t, 8>>(differs);
  uint64_t word = 0;
  for (size_t i = 0; i < eights.size(); ++i) word |= (eights[i] * kGatherBits >> 56) << (8 * i);
  return word;
}

template <typename Unit>
void MarkUnits(std::span<const std::byte> before, std::span<const std::byte> after,
               std::span<uint64_t> changed) {
  constexpr size_t kBytes = kUnitsPerWord * sizeof(Unit);
  const size_t words = before.size() / kBytes;
  for (size_t word = 0; word < words; ++word) {
    changed[word] = ChangesInWord<Unit>(&before[word * kBytes], &after[word * kBytes]);
  }
  if (words == changed.size()) return;
  std::array<std::array<std::byte, kBytes>, 2> padded{};
  std::ranges::copy(before.subspan(words * kBytes), padded[0].begin());
  std::ranges::copy(after.subspan(words * kBytes), padded[1].begin());
  changed[words] = ChangesInWord<Unit>(padded[0].data(), padded[1].data());
}

template <typename Unit>
void TakeUnits(std::span<const std::byte> values, std::span<const uint64_t> changed, int64_t count,
               v1::Patch& patch) {
  std::string& all_gaps = *patch.mutable_gaps();
  all_gaps.resize(count + values.size() / sizeof(Unit) / kOnlySkips);
  patch.mutable_values()->resize(count * sizeof(Unit));
  char* gaps = all_gaps.data();
  char* taken = patch.mutable_values()->data();
  size_t next = 0;
  for (size_t word = 0; word < changed.size(); ++word) {
    for (uint64_t bits = changed[word]; bits != 0; bits &= bits - 1, taken += sizeof(Unit)) {
      const size_t offset = word * kUnitsPerWord + std::countr_zero(bits);
      for (; offset - next >= kOnlySkips; next += kOnlySkips)
        *gaps++ = static_cast<char>(kOnlySkips);
      *gaps++ = static_cast<char>(offset - next);
      std::memcpy(taken, &values[offset * sizeof(Unit)], sizeof(Unit));
      next = offset + 1;
    }
  }
  all_gaps.resize(gaps - all_gaps.data());
}

}  // namespace

void MarkChanges(std::span<const std::byte> before, std::span<const std::byte> after, int unit,
                 std::span<uint64_t> changed) {
  if (unit == 1) return MarkUnits<uint8_t>(before, after, changed);
  (unit == 2 ? MarkUnits<uint16_t> : MarkUnits<uint32_t>)(before, after, changed);
}

v1::Patch WholePatch(std::span<const std::byte> values) {
  v1::Patch patch;
  patch.set_whole(true);
  patch.set_values(values.data(), values.size());
  return patch;
}

v1::Patch PatchOf(std::span<const std::byte> values, int unit, std::span<const uint64_t> changed) {
  int64_t count = 0;
  for (const uint64_t word : changed) count += std::popcount(word);
  v1::Patch patch;
  if (count == 0) return patch;
  // Where that matters, nearly every gap takes one byte.
  if (unit == 1 || count * (unit + 1) >= std::ssize(values)) return WholePatch(values);
  (unit == 2 ? TakeUnits<uint16_t> : TakeUnits<uint32_t>)(values, changed, count, patch);
  return patch;
}

absl::Status CheckPatch(const v1::Patch& patch, int64_t count, int unit) {
  int64_t units = patch.whole() ? count : 0;
  int64_t skipped = 0;
  for (const uint8_t gap : patch.gaps()) {
    skipped += gap;
    units += gap == kOnlySkips ? 0 : 1;
  }
  if (std::ssize(patch.values()) == units * unit && units + skipped <= count)
    return absl::OkStatus();
  return absl::InternalError("a worker has sent a patch that does not fit its run.");
}

std::vector<int64_t> OffsetsIn(const v1::Patch& patch, int unit) {
  std::vector<int64_t> offsets(patch.values().size() / unit);
  if (patch.whole()) std::iota(offsets.begin(), offsets.end(), 0);
  auto offset = offsets.begin();
  int64_t next = 0;
  for (const uint8_t gap : patch.gaps()) {
    next += gap;
    if (gap != kOnlySkips) *offset++ = next++;
  }
  return offsets;
}

}  // namespace shardkeep
