// Parses, resolves and reserves TCP addresses.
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

// Whether every address that the host's name resolves to is a loopback address.
absl::StatusOr<bool> IsLoopback(const Address& address);

// Checks that a server could listen at `address`. An error gives the system's reason, which gRPC
// and civetweb do not report. Returns the address with port 0 replaced by a free port.
absl::StatusOr<Address> ProbePort(const Address& address);

// While this lives the system gives the port to nobody who asks for any free one. A server can
// still listen on it, with SO_REUSEADDR.
struct ReservedPort {
  Address address;
  FileDescriptor socket;
};
absl::StatusOr<ReservedPort> ReservePort(const Address& address);

// Opens a connection and closes it at once, which wakes a server that is waiting for one.
void WakeServer(const Address& address);

}  // namespace shardkeep
