// Settings that more than one program takes.
#pragma once

#include <string>

#include "common/flags.h"

namespace shardkeep {

inline constexpr const char* kDefaultCoordinator = "127.0.0.1:7470";
inline constexpr double kDefaultLeaseSeconds = 10;
inline constexpr double kDefaultTimeoutSeconds = 1800;

inline void AddLeaseFlag(Flags& flags, double& seconds) {
  flags.Add({"--lease", "Seconds within which a dead or frozen member is named", "SHARDKEEP_LEASE"},
            seconds, 1.0, 3600.0);
}

inline void AddTimeoutFlag(Flags& flags, double& seconds) {
  flags.Add({"--timeout", "Seconds to wait for a member that is alive but does not arrive",
             "SHARDKEEP_TIMEOUT"},
            seconds, 1.0, 1e6);
}

inline void AddTransportFlag(Flags& flags, std::string& transport) {
  flags.Add(
      {"--transport", "auto is NCCL on GPUs, else shared memory within a host and Gloo beyond",
       "SHARDKEEP_TRANSPORT"},
      transport, {"auto", "shm", "gloo", "nccl"});
}

inline void AddDeviceFlag(Flags& flags, std::string& device) {
  flags.Add({"--device", "Where the model lives", "SHARDKEEP_DEVICE"}, device, {"cpu", "cuda"});
}

}  // namespace shardkeep
