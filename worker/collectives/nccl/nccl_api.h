// Every call that is made to NCCL, as one table; see also common/device/cuda/cuda_api.h. The values
// are those of nccl.h, which is not needed to build.
#pragma once

#include <array>
#include <climits>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace shardkeep {

using NcclComm = void*;

enum class NcclResult {
  kSuccess = 0,
  kInvalidUsage = 5,
  kRemoteError = 6,
  kInProgress = 7,  // The work is not on its stream yet.
};

enum class NcclType { kByte = 1, kFloat32 = 7, kFloat64 = 8 };

inline constexpr int kNcclSum = 0;

struct NcclId {
  std::array<char, 128> bytes;
};

// ncclConfig_t as of 2.18. Later releases read a shorter one by its size and version.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = 21801;
  int blocking = 0;
  int cluster_size = INT_MIN;  // INT_MIN means unset.
  int min_blocks = INT_MIN;
  int max_blocks = INT_MIN;
  const char* network = nullptr;
  int split_share = INT_MIN;
  int traffic_class = INT_MIN;  // Later releases read this field where 2.18 has padding.
};

// Each function is the NCCL call of its name. Reductions are sums: ncclAvg would round 1/n.
// Threads may call at once with different communicators, and a group is one thread's.
class NcclApi {
 public:
  virtual ~NcclApi() = default;

  virtual std::string GetErrorString(NcclResult result) = 0;
  virtual NcclResult GetUniqueId(NcclId* id) = 0;
  // Makes a communicator that does not block.
  virtual NcclResult CommInitRank(NcclComm* comm, int ranks, const NcclId& id, int rank) = 0;
  virtual NcclResult CommGetAsyncError(NcclComm comm) = 0;
  virtual NcclResult CommAbort(NcclComm comm) = 0;
  virtual NcclResult GroupStart() = 0;
  virtual NcclResult GroupEnd() = 0;

  virtual NcclResult ReduceScatter(const void* send, void* receive, size_t count, NcclType type,
                                   NcclComm comm, void* stream) = 0;
  virtual NcclResult AllGather(const void* send, void* receive, size_t count, NcclType type,
                               NcclComm comm, void* stream) = 0;
  virtual NcclResult AllReduce(const void* send, void* receive, size_t count, NcclType type,
                               NcclComm comm, void* stream) = 0;
  virtual NcclResult Send(const void* send, size_t count, NcclType type, int peer, NcclComm comm,
                          void* stream) = 0;
  virtual NcclResult Recv(void* receive, size_t count, NcclType type, int peer, NcclComm comm,
                          void* stream) = 0;
};

// Loads the first libnccl.so.2 that it finds: one that is loaded already, as PyTorch's is; that at
// $SHARDKEEP_NCCL; that of this program's Python environment; or the system's.
absl::StatusOr<std::shared_ptr<NcclApi>> LoadNccl();

// Called before NCCL is first used, this makes collectives on several streams start in the order of
// their calls. That holds for the whole process, and deadlocks if ranks differ in that order, as
// they do when a second model or the trainer calls from another thread.
void OrderLaunches();

// NCCL refuses two ranks on one GPU. Called before it is first used, this makes the process pass
// for a host of its own, which talks over loopback. That is for checking results, and is slow.
void PoseAsOwnHost(int rank);

}  // namespace shardkeep
