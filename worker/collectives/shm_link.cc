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

}  // namespace

absl::Status ConnectShm(const Topology& topology, const std::string& key, PeerArenas& arenas,
                        Links& links) {
  const std::span<const std::byte> own = topology.arena->bytes();
  return ConnectNeighbours(
      topology, key, [&](int member, LocalSocket socket, FileDescriptor arena) -> absl::Status {
        if (!arenas[member]) {
          SK_ASSIGN_OR_RETURN(
              arenas[member],
              topology.device.Import(std::move(arena), std::ssize(own), Mapping::Access::kRead));
        }
        links[member] = std::make_unique<ShmLink>(std::move(socket), own, arenas[member],
                                                  topology.collective_timeout);
        return absl::OkStatus();
      });
}

}  // namespace shardkeep
