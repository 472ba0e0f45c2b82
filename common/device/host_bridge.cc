#include "common/device/host_bridge.h"

#include <algorithm>

#include "common/status.h"

namespace shardkeep {
namespace {

constexpr size_t kStagingBytes = 1 << 20;

}  // namespace

absl::StatusOr<HostBridge> HostBridge::Create(Device& device, Stream& stream) {
  HostBridge bridge(device, stream);
  if (device.info().kind != DeviceKind::kCpu) {
    SK_ASSIGN_OR_RETURN(bridge.staging_, device.AllocateStaging(kStagingBytes));
  }
  return bridge;
}

absl::Status HostBridge::Download(std::span<const std::byte> source, std::byte* host) {
  if (!staging_) {
    stream_.Copy(source, host);
    stream_.Drain();
  }
  for (size_t at = 0; staging_ && at < source.size(); at += kStagingBytes) {
    const size_t size = std::min(kStagingBytes, source.size() - at);
    stream_.Copy(source.subspan(at, size), staging_->as<std::byte>());
    stream_.Drain();
    std::copy_n(staging_->as<std::byte>(), size, host + at);
  }
  return device_.Poll();
}

absl::Status HostBridge::Upload(std::span<const std::byte> host, std::byte* target) {
  if (!staging_) return Download(host, target);
  for (size_t at = 0; at < host.size(); at += kStagingBytes) {
    const size_t size = std::min(kStagingBytes, host.size() - at);
    std::copy_n(&host[at], size, staging_->as<std::byte>());
    stream_.Copy(staging_->bytes().first(size), target + at);
    stream_.Drain();
  }
  return device_.Poll();
}

}  // namespace shardkeep
