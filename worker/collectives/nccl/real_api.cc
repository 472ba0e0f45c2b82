#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "common/status.h"
#include "worker/collectives/nccl/nccl_api.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLibrary = "libnccl.so.2";
constexpr int kOldestVersion = 22600;  // The first to order launches across communicators.

template <typename... Arguments>
using Function = NcclResult (*)(Arguments...);

class RealApi final : public NcclApi {
 public:
  // The library is never unloaded, since its threads may outlive its communicators.
  absl::Status Bind(void* library) {
    absl::Status status;
    const auto bind = [&]<typename Pointer>(Pointer& function, const char* name) {
      function = reinterpret_cast<Pointer>(dlsym(library, name));
      if (function == nullptr) status.Update(Refused(kLibrary, " lacks ", name, ". Update NCCL."));
    };
    Function<int*> get_version = nullptr;
    bind(get_version, "ncclGetVersion");
    bind(get_error_string_, "ncclGetErrorString");
    bind(get_unique_id_, "ncclGetUniqueId");
    bind(init_rank_, "ncclCommInitRankConfig");
    bind(get_async_error_, "ncclCommGetAsyncError");
    bind(abort_, "ncclCommAbort");
    bind(group_start_, "ncclGroupStart");
    bind(group_end_, "ncclGroupEnd");
    bind(reduce_scatter_, "ncclReduceScatter");
    bind(all_gather_, "ncclAllGather");
    bind(all_reduce_, "ncclAllReduce");
    bind(send_, "ncclSend");
    bind(recv_, "ncclRecv");
    SK_RETURN_IF_ERROR(status);
    int version = 0;
    get_version(&version);
    if (version >= kOldestVersion) return absl::OkStatus();
    return Refused("NCCL has the version code ", version, ". Install 2.26 or later.");
  }

  std::string GetErrorString(NcclResult result) override { return get_error_string_(result); }
  NcclResult GetUniqueId(NcclId* id) override { return get_unique_id_(id); }
  NcclResult CommInitRank(NcclComm* comm, int ranks, const NcclId& id, int rank) override {
    NcclConfig config;
    return init_rank_(comm, ranks, id, rank, &config);
  }
  NcclResult CommGetAsyncError(NcclComm comm) override {
    NcclResult state = NcclResult::kSuccess;
    const NcclResult result = get_async_error_(comm, &state);
    return result == NcclResult::kSuccess ? state : result;
  }
  NcclResult CommAbort(NcclComm comm) override { return abort_(comm); }
  NcclResult GroupStart() override { return group_start_(); }
  NcclResult GroupEnd() override { return group_end_(); }
  NcclResult ReduceScatter(const void* send, void* receive, size_t count, NcclType type,
                           NcclComm comm, void* stream) override {
    return reduce_scatter_(send, receive, count, type, kNcclSum, comm, stream);
  }
  NcclResult AllGather(const void* send, void* receive, size_t count, NcclType type, NcclComm comm,
                       void* stream) override {
    return all_gather_(send, receive, count, type, comm, stream);
  }
  NcclResult AllReduce(const void* send, void* receive, size_t count, NcclType type, NcclComm comm,
                       void* stream) override {
    return all_reduce_(send, receive, count, type, kNcclSum, comm, stream);
  }
  NcclResult Send(const void* send, size_t count, NcclType type, int peer, NcclComm comm,
                  void* stream) override {
    return send_(send, count, type, peer, comm, stream);
  }
  NcclResult Recv(void* receive, size_t count, NcclType type, int peer, NcclComm comm,
                  void* stream) override {
    return recv_(receive, count, type, peer, comm, stream);
  }

 private:
  using Reduction = Function<const void*, void*, size_t, NcclType, int, NcclComm, void*>;

  const char* (*get_error_string_)(NcclResult) = nullptr;
  Function<NcclId*> get_unique_id_ = nullptr;
  Function<NcclComm*, int, NcclId, int, NcclConfig*> init_rank_ = nullptr;
  Function<NcclComm, NcclResult*> get_async_error_ = nullptr;
  Function<NcclComm> abort_ = nullptr;
  Function<> group_start_ = nullptr;
  Function<> group_end_ = nullptr;
  Reduction reduce_scatter_ = nullptr;
  Function<const void*, void*, size_t, NcclType, NcclComm, void*> all_gather_ = nullptr;
  Reduction all_reduce_ = nullptr;
  Function<const void*, size_t, NcclType, int, NcclComm, void*> send_ = nullptr;
  Function<void*, size_t, NcclType, int, NcclComm, void*> recv_ = nullptr;
};

std::string FindLibrary() {
  if (const char* chosen = std::getenv("SHARDKEEP_NCCL")) return chosen;
  std::error_code ignored;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  for (const fs::directory_entry& python : fs::directory_iterator(prefix / "lib", ignored)) {
    const fs::path path = python.path() / "site-packages/nvidia/nccl/lib" / kLibrary;
    if (fs::exists(path, ignored)) return path;
  }
  return kLibrary;
}

}  // namespace

absl::StatusOr<std::shared_ptr<NcclApi>> LoadNccl() {
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) library = dlopen(FindLibrary().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return Refused("cannot load NCCL (", dlerror(), "). Install it, or set SHARDKEEP_NCCL to the ",
                   "path of ", kLibrary, ".");
  }
  auto api = std::make_shared<RealApi>();
  SK_RETURN_IF_ERROR(api->Bind(library));
  return api;
}

void OrderLaunches() { setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0); }

void PoseAsOwnHost(int rank) {
  setenv("NCCL_HOSTID", absl::StrCat("shardkeep-", rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_NET", "Socket", 1);
}

}  // namespace shardkeep
