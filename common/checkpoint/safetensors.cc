#include "common/checkpoint/safetensors.h"

#include <bit>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "common/checkpoint/index.h"
#include "common/net/local_socket.h"

namespace shardkeep {
namespace {

static_assert(std::endian::native == std::endian::little, "The format is little-endian.");

using Header = nlohmann::json;

constexpr int64_t kLengthBytes = sizeof(int64_t);
constexpr int64_t kLongestHeader = 100'000'000;  // As in the format's own reader.

}  // namespace

std::string StoredName(DType dtype) {
  if (dtype == DType::kFloat32) return "F32";
  if (!IsFloat(dtype)) return "U8";
  return dtype == DType::kBFloat16 ? "BF16" : "F16";
}

std::string WriteHeader(const std::vector<StoredTensor>& tensors) {
  Header header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (const StoredTensor& tensor : tensors) {
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {end, end + tensor.bytes}}};
    end += tensor.bytes;
  }
  std::string text = header.dump(-1, ' ', false, Header::error_handler_t::replace);
  text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
  const int64_t length = std::ssize(text);
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

absl::StatusOr<std::vector<StoredTensor>> ReadHeader(
    int64_t size, const std::function<absl::Status(int64_t, std::span<std::byte>)>& read) {
  int64_t length = -1;
  if (size >= kLengthBytes) SK_RETURN_IF_ERROR(read(0, BytesOf(length)));
  if (length < 0 || length > std::min(kLongestHeader, size - kLengthBytes)) {
    return Damaged("it has no safetensors header");
  }
  std::string text(length, '\0');
  SK_RETURN_IF_ERROR(read(kLengthBytes, BytesIn(text)));
  const int64_t start = kLengthBytes + length;
  std::vector<StoredTensor> tensors;
  try {
    const Header header = Header::parse(text);
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto [begin, end] = entry.at("data_offsets").get<std::pair<int64_t, int64_t>>();
      if (begin < 0 || begin > end || end > size - start) {
        return Damaged("\"", name, "\" lies outside it");
      }
      tensors.push_back({name, entry.at("dtype"), entry.at("shape"), end - begin, start + begin});
    }
  } catch (const Header::exception& error) {
    return Damaged("its header is not valid: ", error.what());
  }
  return tensors;
}

StoredTensor AsStoredTensor(const TensorSpec& spec) {
  StoredTensor stored{PlainName(spec.name), StoredName(spec.dtype), spec.shape,
                      spec.elements() * SizeOf(spec.dtype)};
  if (spec.dtype == DType::kRaw) {
    stored.dtype = spec.element_type;
    stored.shape.pop_back();
  }
  return stored;
}

std::vector<StoredTensor> BuffersIn(const std::string& tracked) {
  constexpr absl::string_view kPrefix = "buffers/";
  const auto read = [&](int64_t at, std::span<std::byte> target) {
    std::copy_n(BytesIn(tracked).subspan(at, target.size()).data(), target.size(), target.data());
    return absl::OkStatus();
  };
  auto buffers = ReadHeader(std::ssize(tracked), read).value_or(std::vector<StoredTensor>());
  std::erase_if(buffers, [&](const auto& one) { return !absl::StartsWith(one.name, kPrefix); });
  for (StoredTensor& buffer : buffers) buffer.name = PlainName(buffer.name.substr(kPrefix.size()));
  return buffers;
}

}  // namespace shardkeep
