#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>

#include "tests/support/fake_gpu/world.h"

namespace shardkeep::fake {
namespace {

using Bytes = std::vector<std::byte>;
using enum NcclResult;

// What the ranks share of one collective, or of one send and its receive.
struct Operation {
  // Frees the inputs, or a long run would keep all that it has ever sent.
  void Empty() {
    for (auto& [rank, bytes] : inputs) bytes = Bytes();
  }

  std::string signature;
  size_t arrivals = 0;  // How many ranks have made their call.
  size_t finished = 0;
  std::map<int, Mark> marks;    // By rank: its place in its stream.
  std::map<int, Bytes> inputs;  // By rank: what it had when its stream got there.
};

struct Clique {
  int size = 0;
  std::set<int> joined;
  std::set<const Process*> members;
  bool broken = false;  // Whatever is still to run gives garbage, and no error.
  std::map<std::string, Operation> operations;
};

// One rank's part in a collective.
struct Part {
  std::string channel;  // The nth part on a channel is matched with the other ranks' nth.
  std::string signature;
  size_t parties;
  std::span<const std::byte> input;
  std::span<std::byte> output;
  std::function<void(const std::map<int, Bytes>&, std::span<std::byte> output)> finish;
  std::optional<int> peer = std::nullopt;  // Of a send or a receive.
  bool fails = false;
  Operation* operation = nullptr;
};

struct Comm {
  std::string id;
  std::shared_ptr<Clique> clique;
  int rank;
  std::map<std::string, int> turns = {};  // By channel.
  std::string previous = {};              // Where the latest collective of all these ranks ran.
  std::set<std::string> connected = {};   // The channels that have been connected.
  bool aborted = false;
  NcclResult error = kSuccess;               // The error that its work on the GPU has met.
  std::function<bool()> progress = nullptr;  // While a call is in progress; true ends that.
  std::shared_ptr<Queue> blocked = nullptr;
  std::unique_ptr<std::atomic<int>> callers = std::make_unique<std::atomic<int>>();
};

// The calls that one thread has made since GroupStart.
struct Group {
  std::vector<Part> parts;
  Comm* comm = nullptr;
  void* stream = nullptr;
  bool aborts = false;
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
    const Inside inside(*this, handle);
    Comm& comm = *static_cast<Comm*>(handle);
    if (!Require(!comm.aborted, "an aborted communicator is gone")) return kInvalidUsage;
    // A peer's abort is reported only now and then.
    if (comm.clique->broken && world_->timing() == Timing::kRandom && world_->draw.OneIn(50)) {
      comm.error = kRemoteError;
    }
    if (comm.error != kSuccess) return comm.error;
    if (comm.progress && world_->draw.OneIn(2) && comm.progress()) comm.progress = nullptr;
    return comm.progress ? kInProgress : kSuccess;
  }

  NcclResult CommAbort(NcclComm handle) override {
    Inside inside(*this, handle);
    Comm& comm = *static_cast<Comm*>(handle);
    Require(!std::exchange(comm.aborted, true), "an aborted communicator is gone");
    comm.clique->broken |= !process_.dead;
    if (comm.blocked) comm.blocked->awaits_nccl = false;
    if (Group* const group = OwnGroup()) {
      group->aborts = true;
    } else {
      FinishAbort(inside);
    }
    return kSuccess;
  }

  NcclResult GroupStart() override {
    const Inside inside(*this);
    groups_[std::this_thread::get_id()];
    return kSuccess;
  }

  NcclResult GroupEnd() override {
    Inside inside(*this);
    Group group = std::move(groups_.extract(std::this_thread::get_id()).mapped());
    if (group.aborts) FinishAbort(inside);
    return group.parts.empty() ? kSuccess
                               : Begin(*group.comm, group.stream, std::move(group.parts));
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
    Inside inside(*this, handle);
    Comm& comm = *static_cast<Comm*>(handle);
    const size_t bytes = count * SizeOf(type);
    const std::span input(static_cast<const std::byte*>(send), bytes);
    const std::span output(static_cast<std::byte*>(receive), bytes * comm.clique->size);
    RequireApartOrAt(input, output, comm.rank * bytes);
    Part part = Collective("AllGather", count, type, comm, inside);
    part.input = input;
    part.output = output;
    part.finish = [=](const auto& all, std::span<std::byte> whole) {
      for (const auto& [rank, slice] : all)
        std::copy(slice.begin(), slice.end(), &whole[rank * bytes]);
    };
    part.fails = std::exchange(process_.fail_next_all_gather, false);
    return Add(comm, stream, std::move(part));
  }

  NcclResult Send(const void* send, size_t count, NcclType type, int peer, NcclComm handle,
                  void* stream) override {
    Inside inside(*this, handle);
    Comm& comm = *static_cast<Comm*>(handle);
    world_->Load(process_, "SendRecv", inside.lock);
    const std::span input(static_cast<const std::byte*>(send), count * SizeOf(type));
    process_.bytes_sent[peer] += std::ssize(input);
    return Add(comm, stream,
               {.channel = absl::StrCat(comm.rank, ">", peer),
                .signature = Describe("", count, type),
                .parties = 2,
                .input = input,
                .finish = [](const auto&, auto) {},
                .peer = peer});
  }

  NcclResult Recv(void* receive, size_t count, NcclType type, int peer, NcclComm handle,
                  void* stream) override {
    Inside inside(*this, handle);
    Comm& comm = *static_cast<Comm*>(handle);
    world_->Load(process_, "SendRecv", inside.lock);
    const auto finish = [=](const auto& all, std::span<std::byte> output) {
      std::copy(all.at(peer).begin(), all.at(peer).end(), output.begin());
    };
    return Add(comm, stream,
               {.channel = absl::StrCat(peer, ">", comm.rank),
                .signature = Describe("", count, type),
                .parties = 2,
                .output = {static_cast<std::byte*>(receive), count * SizeOf(type)},
                .finish = finish,
                .peer = peer});
  }

 private:
  // Takes the world's lock for a call, but first makes sure that no other thread is in one with the
  // same communicator.
  class Inside {
   public:
    explicit Inside(FakeNccl& nccl, NcclComm comm = nullptr)
        : callers_(comm == nullptr ? nullptr : static_cast<Comm*>(comm)->callers.get()) {
      Require(callers_ == nullptr || ++*callers_ == 1, "one thread at a time uses a communicator");
      std::this_thread::yield();
      lock = World::Lock(nccl.world_->mutex);
    }
    ~Inside() {
      if (callers_ != nullptr) --*callers_;
    }

    World::Lock lock;

   private:
    std::atomic<int>* const callers_;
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

  Group* OwnGroup() {
    const auto found = groups_.find(std::this_thread::get_id());
    return found == groups_.end() ? nullptr : &found->second;
  }

  // NCCL waits for the communicator's kernels, and then frees memory, which waits for all others.
  void FinishAbort(Inside& inside) { world_->AwaitDevice(process_, inside.lock, "ncclCommAbort"); }

  NcclResult Reduce(const std::string& name, const void* send, void* receive, size_t count,
                    NcclType type, bool scatter, NcclComm handle, void* stream) {
    Inside inside(*this, handle);
    Comm& comm = *static_cast<Comm*>(handle);
    const size_t bytes = count * SizeOf(type);
    const size_t offset = scatter ? comm.rank * bytes : 0;
    Part part = Collective(name, count, type, comm, inside);
    part.input = {static_cast<const std::byte*>(send), bytes * (scatter ? comm.clique->size : 1)};
    part.output = {static_cast<std::byte*>(receive), bytes};
    RequireApartOrAt(part.output, part.input, offset);
    part.finish = [=](const auto& all, std::span<std::byte> output) {
      (type == NcclType::kFloat32 ? SumAs<float> : SumAs<double>)(all, offset, output);
    };
    return Add(comm, stream, std::move(part));
  }

  Part Collective(const std::string& name, size_t count, NcclType type, Comm& comm,
                  Inside& inside) {
    world_->Load(process_, name, inside.lock);
    for (int peer = 0; peer < comm.clique->size; ++peer) {
      if (peer != comm.rank)
        process_.bytes_sent[peer] += static_cast<int64_t>(count * SizeOf(type));
    }
    // So the ranks must also agree on the order across the communicators that all of them are in.
    const std::string after = comm.turns.empty() ? "" : comm.previous;
    for (Comm& other : comms_) {
      if (std::ranges::includes(comm.clique->members, other.clique->members)) {
        other.previous = comm.id;
      }
    }
    return {.channel = "all",
            .signature = absl::StrCat(Describe(name, count, type), " after ", after),
            .parties = static_cast<size_t>(comm.clique->size)};
  }

  NcclResult Add(Comm& comm, void* stream, Part part) {
    if (!Require(!comm.aborted, "an aborted communicator is gone") ||
        !Require(!comm.progress, "a communicator takes no call while one is in progress")) {
      return kInvalidUsage;
    }
    Operation& operation =
        comm.clique->operations[absl::StrCat(part.channel, " ", comm.turns[part.channel]++)];
    if (operation.signature.empty()) operation.signature = part.signature;
    comm.clique->broken |=
        !Require(operation.signature == part.signature,
                 absl::StrCat("ranks issue the same collectives in the same order, and not ",
                              operation.signature, " against ", part.signature));
    ++operation.arrivals;
    part.operation = &operation;
    Group* const group = OwnGroup();
    if (group == nullptr) return Begin(comm, stream, {std::move(part)});
    group->parts.push_back(std::move(part));
    group->comm = &comm;
    group->stream = stream;
    return kSuccess;
  }

  // The work reaches its stream only after some polls. A first send or receive must also wait until
  // the peer makes its call, since the two then connect.
  NcclResult Begin(Comm& comm, void* stream, std::vector<Part> parts) {
    ++process_.collectives;
    std::vector<const Operation*> connecting;
    for (const Part& part : parts) {
      if (part.peer && comm.connected.insert(part.channel).second)
        connecting.push_back(part.operation);
    }
    process_.connections += std::ssize(connecting);
    comm.blocked = process_.streams.at(stream);
    comm.blocked->awaits_nccl = true;
    comm.progress = [this, &comm, stream, connecting, parts = std::move(parts)] {
      const auto alone = [](const Operation* operation) { return operation->arrivals < 2; };
      if (process_.synchronizing > 0 || std::ranges::any_of(connecting, alone)) return false;
      std::exchange(comm.blocked, nullptr)->awaits_nccl = false;
      const Mark mark = world_->Enqueue(
          process_, stream, [this, &comm, parts](bool urgent) { return Run(comm, parts, urgent); });
      for (const Part& part : parts) part.operation->marks[comm.rank] = mark;
      return true;
    };
    return kInProgress;
  }

  bool Run(Comm& comm, const std::vector<Part>& parts, bool urgent) {
    // A collective that fails goes on spinning. Only a poll shows it, and only an abort ends it.
    if (parts.front().fails && !comm.aborted) {
      comm.error = kRemoteError;
      return false;
    }
    for (const Part& part : parts) {
      if (!Require(process_.Holds(part.input.data(), part.input.size()) &&
                       process_.Holds(part.output.data(), part.output.size()),
                   "a collective may touch only memory that its process holds")) {
        return true;
      }
      const std::byte* const input = process_.Resolve(part.input.data(), part.input.size());
      part.operation->inputs.try_emplace(comm.rank, input, input + part.input.size());
    }
    const auto complete = [&](const Part& part) {
      for (const auto& [rank, mark] : part.operation->marks) world_->Reach(mark, urgent);
      return part.operation->inputs.size() == part.parties;
    };
    const bool broken = comm.clique->broken || comm.aborted;
    if (!broken && !std::ranges::all_of(parts, complete)) return false;
    for (const Part& part : parts) {
      const std::span output(process_.Resolve(part.output.data(), part.output.size()),
                             part.output.size());
      broken ? void(std::ranges::fill(output, kPoison))
             : part.finish(part.operation->inputs, output);
      if (++part.operation->finished == part.parties) part.operation->Empty();
    }
    return true;
  }

  const std::shared_ptr<World> world_;
  Process& process_;
  std::deque<Comm> comms_;
  std::map<std::thread::id, Group> groups_;
};

}  // namespace

std::shared_ptr<NcclApi> World::Nccl(Process& process) {
  return std::make_shared<FakeNccl>(shared_from_this(), process);
}

}  // namespace shardkeep::fake
