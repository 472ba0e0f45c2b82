#include "worker/collectives/neighbours.h"

namespace shardkeep {
namespace {

using Greet = std::function<absl::Status(int, LocalSocket, FileDescriptor)>;

// Both sides send their number and their arena.
absl::Status Introduce(const Topology& topology, LocalSocket socket, std::vector<bool>& connected,
                       const Greet& greet) {
  int member = topology.self;
  SK_RETURN_IF_ERROR(socket.Send(BytesOf(member), topology.arena->Export()));
  SK_ASSIGN_OR_RETURN(
      FileDescriptor descriptor,
      socket.Receive(BytesOf(member), topology.connect_timeout, topology.interrupt));
  if (member < 0 || member >= std::ssize(connected) || member == topology.self ||
      connected[member]) {
    return absl::InternalError("a process that is not an awaited member has connected");
  }
  connected[member] = true;
  return greet(member, std::move(socket), std::move(descriptor));
}

absl::Status ConnectAll(const Topology& topology, const std::string& key, const Greet& greet) {
  SK_ASSIGN_OR_RETURN(const LocalListener listener, LocalListener::Create());
  SK_RETURN_IF_ERROR(
      topology.rendezvous.Put(absl::StrCat(key, "/", topology.self), listener.name()));
  std::vector<bool> connected(topology.members.size());
  // Each member calls those before it, and then answers those after it.
  for (int member = 0; member < std::ssize(topology.members); ++member) {
    if (member == topology.self || !topology.members[member].shares_memory) continue;
    if (member < topology.self) {
      SK_ASSIGN_OR_RETURN(const std::string name,
                          topology.rendezvous.Get(absl::StrCat(key, "/", member)));
      SK_ASSIGN_OR_RETURN(LocalSocket socket, LocalSocket::Connect(name));
      SK_RETURN_IF_ERROR(Introduce(topology, std::move(socket), connected, greet));
    } else {
      SK_ASSIGN_OR_RETURN(LocalSocket socket,
                          listener.Accept(topology.connect_timeout, topology.interrupt));
      SK_RETURN_IF_ERROR(Introduce(topology, std::move(socket), connected, greet));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ConnectNeighbours(const Topology& topology, const std::string& key,
                               const Greet& greet) {
  return WithContext(absl::StrCat("rank ", topology.members[topology.self].rank,
                                  " cannot share memory with its peers"),
                     ConnectAll(topology, key, greet));
}

absl::StatusOr<PeerArenas> MapNeighbours(const Topology& topology) {
  PeerArenas arenas(topology.members.size());
  SK_RETURN_IF_ERROR(
      ConnectNeighbours(topology, "arenas", [&](int member, LocalSocket, FileDescriptor arena) {
        auto mapped = topology.device.Import(std::move(arena), std::ssize(topology.arena->bytes()),
                                             Mapping::Access::kRead);
        if (mapped.ok()) arenas[member] = *std::move(mapped);
        return absl::OkStatus();
      }));
  return arenas;
}

}  // namespace shardkeep
