// Lets the coordinator and its callers refuse each other if their releases cannot work together.
#pragma once

#include "common/status.h"
#include "common/version.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

inline v1::Release OwnRelease() {
  v1::Release release;
  release.set_protocol(kProtocol);
  release.set_version(kVersion);
  return release;
}

inline absl::Status CheckReleases(const v1::Release& coordinator, const v1::Release& caller) {
  if (coordinator.protocol() == caller.protocol()) return absl::OkStatus();
  const auto name = [](const v1::Release& release) -> std::string {
    if (release.protocol() == 0) return "an earlier release that sends no protocol version";
    return absl::StrCat("Shardkeep ", release.version(), " (protocol ", release.protocol(), ")");
  };
  return Refused("the coordinator runs ", name(coordinator), ", but this process runs ",
                 name(caller), ". Install the same release on every host, and restart both.");
}

}  // namespace shardkeep
