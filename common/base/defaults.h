// Settings that more than one program takes.
#pragma once

#include <string>

#include "common/base/flags.h"
#include "common/base/limits.h"

namespace shardkeep {

inline constexpr const char* kDefaultCoordinator = "127.0.0.1:7470";
inline constexpr double kDefaultLeaseSeconds = 10;
inline constexpr double kDefaultTimeoutSeconds = 1800;
inline constexpr double kDefaultGraceSeconds = 5;

inline void AddLeaseFlag(Flags& flags, double& seconds) {
  flags.Add({"--lease", "Seconds within which a dead or frozen member is named", "SHARDKEEP_LEASE"},
            seconds, 1.0, 3600.0);
}

inline void AddTimeoutFlag(Flags& flags, double& seconds) {
  flags.Add({"--timeout", "Seconds to wait for a member that is alive but does not arrive",
             "SHARDKEEP_TIMEOUT"},
            seconds, 1.0, 1e6);
}

inline void AddGraceFlag(Flags& flags, double& seconds) {
  flags.Add({"--grace", "Seconds that trainers get to end by themselves after a failure or signal",
             "SHARDKEEP_GRACE"},
            seconds, 0.0, 1e6);
}

// What a job does about faults. A launcher passes it on to its workers.
struct FaultPolicy {
  int replicas = -1;  // Negative means 1 on GPUs and across failure domains, otherwise 0.
  int min_members = 0;
  int max_restarts = 3;
};

inline void AddFaultFlags(Flags& flags, FaultPolicy& policy) {
  flags.Add(
      {"--replicas",
       "Copies of each shard on another worker, 0 or 1; by default 1 on GPUs and across hosts",
       "SHARDKEEP_REPLICAS"},
      policy.replicas, 0, 1);
  flags.Add({"--min-members", "Go on with the survivors of a loss, down to so many members",
             "SHARDKEEP_MIN_MEMBERS"},
            policy.min_members, 1, kMaxMembers);
  flags.Add({"--max-restarts", "How often a member is restarted without a step in between",
             "SHARDKEEP_MAX_RESTARTS"},
            policy.max_restarts, 0, 1000);
}

inline void AddLogFormatFlag(Flags& flags, std::string& format) {
  flags.Add({"--log-format", "json writes one object on each line", "SHARDKEEP_LOG_FORMAT"}, format,
            {"text", "json"});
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
