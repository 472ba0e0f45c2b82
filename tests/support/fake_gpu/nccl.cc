#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

#include "tests/support/fake_gpu/world.h"

namespace shardkeep::fake {
namespace {

using Bytes = std::vector<std::byte>;
using enum NcclResult;

// Where one collective, or one send and its receive, come together.
struct Meeting {
  std::string signature;
  std::map<int, Mark> marks;    // By rank: its place in its stream.
  std::map<int, Bytes> inputs;  // By rank: what it had when its stream got there.
};

struct Clique {
  int size = 0;
  std::set<int> joined;
  std::set<const Process*> members;
  bool broken = false;  // Whatever is still to run gives garbage, and no error.
  std::map<std::string, Meeting> meetings;
};

// One rank's part in a meeting.
struct Part {
  std::string channel;  // The nth part on a channel meets the other ranks' nth.
  std::string signature;
  size_t parties;
  std::span<const std::byte> input;
  std::span<std::byte> output;
  std::function<void(const std::map<int, Bytes>&)> finish;
  Meeting* meeting = nullptr;
};

struct Comm {
  std::string id;
  std::shared_ptr<Clique> clique;
  int rank;
  std::map<std::string, int> turns = {};  // By channel.
  std::string previous = {};              // Where the latest collective of all these ranks ran.
  bool aborted = false;
  std::function<bool()> progress = nullptr;  // While a call is in progress; true ends that.
  std::shared_ptr<Queue> blocked = nullptr;
};

size_t SizeOf(NcclType type) {
  return type == NcclType::kByte ? 1 : (type == NcclType::kFloat32 ? 4 : 8);
}

template <typename T>
void SumAs(const std::map<int, Bytes>& inputs, size_t offset, std::span<std::byte> output) {
  for (size_t at = 0; at < output.size(); at += sizeof(T)) {
    T sum = 0;
    for (const auto& [rank, bytes] : inputs)
      sum += *reinterpret_cast<const T*>(&bytes[offset + at]);
    std::memcpy(&output[at], &sum, sizeof sum);
  }
}

class FakeNccl final : public NcclApi {
 public:
  FakeNccl(std::shared_ptr<World> world, Process& process)
      : world_(std::move(world)), process_(process) {}

  std::string GetErrorString(NcclResult result) override {
    return absl::StrCat("error ", static_cast<int>(result));
  }

  NcclResult GetUniqueId(NcclId* id) override {
    const Inside inside(*this);
    const std::string name = absl::StrCat("clique ", world_->names.size());
    *id = {};
    name.copy(id->bytes.data(), name.size());
    world_->names[name] = std::make_shared<Clique>();
    return kSuccess;
  }

  NcclResult CommInitRank(NcclComm* handle, int ranks, const NcclId& id, int rank) override {
    const Inside inside(*this);
    const auto clique = std::static_pointer_cast<Clique>(world_->names.at(id.bytes.data()));
    if (!Require(clique->joined.insert(rank).second, "an id is used once")) return kInvalidUsage;
    clique->size = ranks;
    clique->members.insert(&process_);
    Comm& comm = comms_.emplace_back(Comm{id.bytes.data(), clique, rank});
    comm.progress = [clique] { return std::ssize(clique->joined) == clique->size; };
    *handle = &comm;
    return kInProgress;
  }

  NcclResult CommGetAsyncError(NcclComm handle) override {
    const Inside inside(*this);
    Comm& comm = *static_cast<Comm*>(handle);
    if (!Require(!comm.aborted, "an aborted communicator is gone")) return kInvalidUsage;
    if (comm.progress && world_->draw.OneIn(2) && comm.progress()) comm.progress = nullptr;
    return comm.progress ? kInProgress : kSuccess;
  }

  NcclResult CommAbort(NcclComm handle) override {
    const Inside inside(*this);
    Comm& comm = *static_cast<Comm*>(handle);
    Require(grouping_, "communicators are aborted in one group");
    Require(!std::exchange(comm.aborted, true), "an aborted communicator is gone");
    comm.clique->broken |= !process_.dead;
    if (comm.blocked) comm.blocked->awaits_nccl = false;
    return kSuccess;
  }

  NcclResult GroupStart() override {
    const Inside inside(*this);
    grouping_ = true;
    return kSuccess;
  }

  NcclResult GroupEnd() override {
    const Inside inside(*this);
    grouping_ = false;
    if (group_.empty()) return kSuccess;
    return Begin(*group_comm_, group_stream_, std::exchange(group_, {}));
  }

  NcclResult ReduceScatter(const void* send, void* receive, size_t count, NcclType type,
                           NcclComm comm, void* stream) override {
    return Reduce("ReduceScatter", send, receive, count, type, /*scatter=*/true, comm, stream);
  }

  NcclResult AllReduce(const void* send, void* receive, size_t count, NcclType type, NcclComm comm,
                       void* stream) override {
    return Reduce("AllReduce", send, receive, count, type, /*scatter=*/false, comm, stream);
  }

  NcclResult AllGather(const void* send, void* receive, size_t count, NcclType type,
                       NcclComm handle, void* stream) override {
    const Inside inside(*this);
    if (std::exchange(process_.fail_next_all_gather, false)) return kRemoteError;
    Comm& comm = *static_cast<Comm*>(handle);
    const size_t bytes = count * SizeOf(type);
    const std::span input(static_cast<const std::byte*>(send), bytes);
    const std::span output(static_cast<std::byte*>(receive), bytes * comm.clique->size);
    RequireApartOrAt(input, output, comm.rank * bytes);
    return Collective("AllGather", count, type, comm, stream, input, output, [=](const auto& all) {
      for (const auto& [rank, part] : all) std::ranges::copy(part, &output[rank * bytes]);
    });
  }

  NcclResult Send(const void* send, size_t count, NcclType type, int peer, NcclComm handle,
                  void* stream) override {
    const Inside inside(*this);
    Comm& comm = *static_cast<Comm*>(handle);
    const std::span input(static_cast<const std::byte*>(send), count * SizeOf(type));
    return Add(comm, stream,
               {absl::StrCat(comm.rank, ">", peer),
                Describe("", count, type),
                2,
                input,
                {},
                [](const auto&) {}});
  }

  NcclResult Recv(void* receive, size_t count, NcclType type, int peer, NcclComm handle,
                  void* stream) override {
    const Inside inside(*this);
    Comm& comm = *static_cast<Comm*>(handle);
    const std::span output(static_cast<std::byte*>(receive), count * SizeOf(type));
    return Add(comm, stream,
               {absl::StrCat(peer, ">", comm.rank),
                Describe("", count, type),
                2,
                {},
                output,
                [=](const auto& all) { std::ranges::copy(all.at(peer), output.begin()); }});
  }

 private:
  // Takes the world's lock for a call, but first makes sure that no other thread is in one.
  class Inside {
   public:
    explicit Inside(FakeNccl& nccl) : callers_(nccl.callers_) {
      Require(++callers_ == 1, "one thread calls NCCL at a time");
      std::this_thread::yield();
      lock_ = std::unique_lock(nccl.world_->mutex);
    }
    ~Inside() { --callers_; }

   private:
    std::atomic<int>& callers_;
    std::unique_lock<std::mutex> lock_;
  };

  static std::string Describe(absl::string_view name, size_t count, NcclType type) {
    return absl::StrCat(name, " of ", count, " of type ", static_cast<int>(type));
  }

  static void RequireApartOrAt(std::span<const std::byte> part, std::span<const std::byte> whole,
                               size_t offset) {
    const bool apart =
        part.data() >= whole.data() + whole.size() || whole.data() >= part.data() + part.size();
    Require(apart || part.data() == whole.data() + offset, "in place means at the rank's slice");
  }

  NcclResult Reduce(absl::string_view name, const void* send, void* receive, size_t count,
                    NcclType type, bool scatter, NcclComm handle, void* stream) {
    const Inside inside(*this);
    Comm& comm = *static_cast<Comm*>(handle);
    const size_t bytes = count * SizeOf(type);
    const size_t offset = scatter ? comm.rank * bytes : 0;
    const std::span input(static_cast<const std::byte*>(send),
                          bytes * (scatter ? comm.clique->size : 1));
    const std::span output(static_cast<std::byte*>(receive), bytes);
    RequireApartOrAt(output, input, offset);
    return Collective(name, count, type, comm, stream, input, output, [=](const auto& all) {
      (type == NcclType::kFloat32 ? SumAs<float> : SumAs<double>)(all, offset, output);
    });
  }

  NcclResult Collective(absl::string_view name, size_t count, NcclType type, Comm& comm,
                        void* stream, std::span<const std::byte> input, std::span<std::byte> output,
                        decltype(Part::finish) finish) {
    // So the ranks must also agree on the order across the communicators that all of them are in.
    const std::string after = comm.turns.empty() ? "" : comm.previous;
    for (Comm& other : comms_) {
      if (std::ranges::includes(comm.clique->members, other.clique->members)) {
        other.previous = comm.id;
      }
    }
    return Add(comm, stream,
               {"all", absl::StrCat(Describe(name, count, type), " after ", after),
                static_cast<size_t>(comm.clique->size), input, output, std::move(finish)});
  }

  NcclResult Add(Comm& comm, void* stream, Part part) {
    if (!Require(!comm.aborted, "an aborted communicator is gone") ||
        !Require(!comm.progress, "a communicator takes no call while one is in progress")) {
      return kInvalidUsage;
    }
    Meeting& meeting =
        comm.clique->meetings[absl::StrCat(part.channel, " ", comm.turns[part.channel]++)];
    if (meeting.signature.empty()) meeting.signature = part.signature;
    comm.clique->broken |=
        !Require(meeting.signature == part.signature,
                 absl::StrCat("ranks issue the same collectives in the same order, and not ",
                              meeting.signature, " against ", part.signature));
    part.meeting = &meeting;
    if (!grouping_) return Begin(comm, stream, {std::move(part)});
    group_.push_back(std::move(part));
    group_comm_ = &comm;
    group_stream_ = stream;
    return kSuccess;
  }

  // The work reaches its stream only after some polls.
  NcclResult Begin(Comm& comm, void* stream, std::vector<Part> parts) {
    comm.blocked = process_.streams.at(stream);
    comm.blocked->awaits_nccl = true;
    comm.progress = [this, &comm, stream, parts = std::move(parts)] {
      std::exchange(comm.blocked, nullptr)->awaits_nccl = false;
      const Mark mark = world_->Enqueue(
          process_, stream, [this, &comm, parts](bool urgent) { return Run(comm, parts, urgent); });
      for (const Part& part : parts) part.meeting->marks[comm.rank] = mark;
      return true;
    };
    return kInProgress;
  }

  bool Run(const Comm& comm, const std::vector<Part>& parts, bool urgent) {
    for (const Part& part : parts) {
      if (!Require(process_.Holds(part.input.data(), part.input.size()) &&
                       process_.Holds(part.output.data(), part.output.size()),
                   "a collective may touch only memory that its process holds")) {
        return true;
      }
      part.meeting->inputs.try_emplace(comm.rank, part.input.begin(), part.input.end());
    }
    const auto complete = [&](const Part& part) {
      for (const auto& [rank, mark] : part.meeting->marks) world_->Reach(mark, urgent);
      return part.meeting->inputs.size() == part.parties;
    };
    const bool broken = comm.clique->broken || comm.aborted;
    if (!broken && !std::ranges::all_of(parts, complete)) return false;
    for (const Part& part : parts) {
      broken ? void(std::ranges::fill(part.output, kPoison)) : part.finish(part.meeting->inputs);
    }
    return true;
  }

  const std::shared_ptr<World> world_;
  Process& process_;
  std::atomic<int> callers_ = 0;
  std::deque<Comm> comms_;
  bool grouping_ = false;
  std::vector<Part> group_;
  Comm* group_comm_ = nullptr;
  void* group_stream_ = nullptr;
};

}  // namespace

std::shared_ptr<NcclApi> World::Nccl(Process& process) {
  return std::make_shared<FakeNccl>(shared_from_this(), process);
}

}  // namespace shardkeep::fake
