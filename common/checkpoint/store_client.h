#pragma once

#include <nlohmann/json.hpp>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {

// A connection to the Python process that reaches object stores for this one, and that is started
// on first use. shardkeep/object_store.py describes the calls. Each connection is served by a
// thread of its own, and closing it abandons its upload. Not thread-safe.
class StoreClient {
 public:
  static absl::StatusOr<StoreClient> Connect(std::string url);

  // Makes a call about the URL, and returns its result. `received` gets the bytes that follow that.
  absl::StatusOr<nlohmann::json> Call(absl::string_view name, const nlohmann::json& arguments = {},
                                      std::span<const std::byte> sent = {},
                                      std::span<std::byte> received = {});

 private:
  StoreClient(std::string url, FileDescriptor socket)
      : url_(std::move(url)), socket_(std::move(socket)) {}

  absl::Status Send(std::span<const std::byte> bytes);
  absl::Status Receive(std::span<std::byte> bytes);
  absl::Status Broken();

  std::string url_;
  FileDescriptor socket_;
};

}  // namespace shardkeep
