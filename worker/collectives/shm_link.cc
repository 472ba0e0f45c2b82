#include "worker/collectives/shm_link.h"

namespace shardkeep {
namespace {

struct Offer {
  Greeting greeting;
  uint64_t offset = 0;
};

class ShmLink final : public Link {
 public:
  ShmLink(LocalSocket socket, std::span<const std::byte> arena,
          std::shared_ptr<const Buffer> peer_arena, absl::Duration timeout)
      : socket_(std::move(socket)),
        arena_(arena),
        peer_arena_(std::move(peer_arena)),
        timeout_(timeout) {}

  absl::Status Post(const Greeting& greeting, std::span<const std::byte> outgoing,
                    std::span<std::byte> /*landing*/) override {
    Offer offer{greeting};
    if (!outgoing.empty()) {
      offer.offset =
          reinterpret_cast<uintptr_t>(outgoing.data()) - reinterpret_cast<uintptr_t>(arena_.data());
    }
    SK_RETURN_IF_ERROR(CheckInside(offer, arena_));
    return socket_.Send(BytesOf(offer));
  }

  absl::StatusOr<Greeting> AwaitPeer() override {
    SK_RETURN_IF_ERROR(socket_.Receive(BytesOf(peer_offer_), timeout_, aborted_).status());
    return peer_offer_.greeting;
  }

  absl::StatusOr<const std::byte*> Receive() override {
    SK_RETURN_IF_ERROR(CheckInside(peer_offer_, peer_arena_->bytes()));
    return peer_arena_->bytes().data() + peer_offer_.offset;
  }

  absl::Status Release() override {
    char receipt = 0;
    return socket_.Send(BytesOf(receipt));
  }

  absl::Status Drain() override {
    char receipt = 0;
    return socket_.Receive(BytesOf(receipt), timeout_, aborted_).status();
  }

  void Abort() override { aborted_.Raise(); }

 private:
  static absl::Status CheckInside(const Offer& offer, std::span<const std::byte> arena) {
    if (offer.offset > arena.size() ||
        offer.greeting.outgoing_bytes > arena.size() - offer.offset) {
      return absl::InternalError("bytes to be sent lie outside the arena");
    }
    return absl::OkStatus();
  }

  const LocalSocket socket_;
  const std::span<const std::byte> arena_;
  const std::shared_ptr<const Buffer> peer_arena_;
  const absl::Duration timeout_;
  const Interrupt aborted_;
  Offer peer_offer_;
};

// Both sides send their number and their arena, and make a link of what they get.
absl::Status Introduce(const Topology& topology, LocalSocket socket, PeerArenas& arenas,
                       Links& links) {
  int member = topology.self;
  SK_RETURN_IF_ERROR(socket.Send(BytesOf(member), topology.arena.Export()));
  SK_ASSIGN_OR_RETURN(
      FileDescriptor descriptor,
      socket.Receive(BytesOf(member), topology.connect_timeout, topology.interrupt));
  if (member < 0 || member >= std::ssize(links) || member == topology.self || links[member]) {
    return absl::InternalError("a process that is not an awaited member has connected");
  }
  if (!arenas[member]) {
    SK_ASSIGN_OR_RETURN(arenas[member], topology.device.Import(std::move(descriptor),
                                                               std::ssize(topology.arena.bytes()),
                                                               Mapping::Access::kRead));
  }
  links[member] = std::make_unique<ShmLink>(std::move(socket), topology.arena.bytes(),
                                            arenas[member], topology.collective_timeout);
  return absl::OkStatus();
}

absl::Status ConnectAll(const Topology& topology, const std::string& key, PeerArenas& arenas,
                        Links& links) {
  SK_ASSIGN_OR_RETURN(const LocalListener listener, LocalListener::Create());
  SK_RETURN_IF_ERROR(
      topology.rendezvous.Put(absl::StrCat(key, "/", topology.self), listener.name()));
  // Each member calls those before it, and then answers those after it.
  for (int member = 0; member < std::ssize(topology.members); ++member) {
    if (member == topology.self || !topology.members[member].shares_memory) continue;
    if (member < topology.self) {
      SK_ASSIGN_OR_RETURN(const std::string name,
                          topology.rendezvous.Get(absl::StrCat(key, "/", member)));
      SK_ASSIGN_OR_RETURN(LocalSocket socket, LocalSocket::Connect(name));
      SK_RETURN_IF_ERROR(Introduce(topology, std::move(socket), arenas, links));
    } else {
      SK_ASSIGN_OR_RETURN(LocalSocket socket,
                          listener.Accept(topology.connect_timeout, topology.interrupt));
      SK_RETURN_IF_ERROR(Introduce(topology, std::move(socket), arenas, links));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ConnectShm(const Topology& topology, const std::string& key, PeerArenas& arenas,
                        Links& links) {
  return WithContext(absl::StrCat("rank ", topology.members[topology.self].rank,
                                  " cannot share memory with its peers"),
                     ConnectAll(topology, key, arenas, links));
}

}  // namespace shardkeep
