// TCP addresses.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {

struct Address {
  // Reads "host:port" or "[ipv6]:port".
  static absl::StatusOr<Address> Parse(absl::string_view text);
  std::string ToString() const;

  std::string host;
  int port = 0;
};

// The address of this host through which it would reach `remote`. Sends nothing.
absl::StatusOr<std::string> LocalHostTowards(const Address& remote);

// Whether all that the host's name stands for is.
absl::StatusOr<bool> IsLoopback(const Address& address);

// Checks that a server could listen at `address`, with the system's reason if not, which gRPC and
// the metrics server keep to themselves. Returns the address with port 0 replaced by a free port.
absl::StatusOr<Address> ProbePort(const Address& address);

// While this lives the system gives the port to nobody who asks for any free one. A server can
// still listen on it, with SO_REUSEADDR.
struct ReservedPort {
  Address address;
  FileDescriptor socket;
};
absl::StatusOr<ReservedPort> ReservePort(const Address& address);

// Begins a connection and hangs up, to wake a server.
void Knock(const Address& address);

}  // namespace shardkeep
