// Parses and resolves TCP addresses, and opens sockets at them.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {

struct Address {
  // Reads "host:port" or "[ipv6]:port".
  static absl::StatusOr<Address> Parse(absl::string_view text);
  std::string ToString() const;
  bool operator==(const Address&) const = default;

  std::string host;
  int port = 0;
};

// The address of this host through which it would reach `remote`. Sends nothing.
absl::StatusOr<std::string> LocalHostTowards(const Address& remote);

// The address of a network interface, such as eth0. That of IPv4 comes first.
absl::StatusOr<std::string> HostOfInterface(absl::string_view name);

// Whether the host answers, within `timeout`, that nothing listens at this address.
bool IsClosedPort(const Address& address, absl::Duration timeout);

// Whether every address that the host's name resolves to is a loopback address.
absl::StatusOr<bool> IsLoopback(const Address& address);

// The IP addresses that the host's name resolves to, as text.
absl::StatusOr<std::vector<std::string>> NumericHosts(const Address& address);

// Checks that a server could listen at `address`. Returns it with port 0 replaced by a free port.
absl::StatusOr<Address> ProbePort(const Address& address);

// While this lives the system gives the port to nobody who asks for any free one. A server can
// still listen on it, with SO_REUSEADDR.
struct ReservedPort {
  Address address;
  FileDescriptor socket;
};
absl::StatusOr<ReservedPort> ReservePort(const Address& address);

// Non-blocking sockets that listen on one port, at each address of a host's name.
struct ListeningPort {
  Address address;  // With port 0 replaced by the actual port.
  std::vector<FileDescriptor> sockets;
};
absl::StatusOr<ListeningPort> ListenAt(const Address& address);

// Begins to connect a non-blocking socket. If that fails later, so does its first read.
absl::StatusOr<FileDescriptor> BeginToConnect(const Address& address);

// The two ends of a connected socket.
absl::StatusOr<Address> LocalAddressOf(int socket);
absl::StatusOr<Address> RemoteAddressOf(int socket);

}  // namespace shardkeep
