#pragma once

#include <cstring>
#include <vector>

#include "common/device/device.h"
#include "tests/support/expect.h"

namespace shardkeep {

// Moves a test's values to and from a device, in the order of one stream.
class Workbench {
 public:
  Workbench(Device& device, std::unique_ptr<Stream> stream)
      : device_(device), stream_(std::move(stream)) {}
  explicit Workbench(Device& device) : Workbench(device, device.NewStream()) {}

  Stream& stream() const { return *stream_; }

  // Queues a copy of the values to `target`, and does not wait for it.
  template <typename T>
  std::span<T> Write(const std::vector<T>& values, void* target) {
    const Buffer& staging = Keep(device_.AllocateStaging(BytesFor<T>(values.size())));
    std::copy(values.begin(), values.end(), staging.as<T>());
    stream_->Copy(staging.bytes().first(values.size() * sizeof(T)),
                  static_cast<std::byte*>(target));
    return {static_cast<T*>(target), values.size()};
  }

  // Uploads into memory that lasts as long as this object.
  template <typename T>
  std::span<T> Upload(const std::vector<T>& values) {
    return Write(values, Keep(device_.Allocate(BytesFor<T>(values.size()))).bytes().data());
  }

  template <typename T>
  std::vector<T> Read(std::span<T> source) {
    const auto staging = Must(device_.AllocateStaging(BytesFor<T>(source.size())));
    stream_->Copy(std::as_bytes(source), staging->bytes().data());
    stream_->Drain();
    return {staging->template as<T>(), staging->template as<T>() + source.size()};
  }

 private:
  template <typename T>
  static int64_t BytesFor(size_t count) {
    return static_cast<int64_t>(std::max<size_t>(count, 1) * sizeof(T));
  }
  const Buffer& Keep(absl::StatusOr<std::unique_ptr<Buffer>> buffer) {
    return *buffers_.emplace_back(Must(std::move(buffer)));
  }

  Device& device_;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  const std::unique_ptr<Stream> stream_;  // Destroyed first, which finishes its work.
};

}  // namespace shardkeep
