#include "common/net/address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace shardkeep {
namespace {

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Resolved> Resolve(const Address& address) {
  addrinfo* found = nullptr;
  const std::string port = absl::StrCat(address.port);
  // Without hints, a host that has only IPv6 would get 127.0.0.1 mapped into that.
  const addrinfo hints{};
  const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found);
  if (error != 0) {
    return Unavailable("cannot resolve \"", address.host, "\": ", gai_strerror(error),
                       ". Check the host's name.");
  }
  return Resolved(found, freeaddrinfo);
}

// An IPv4 address is written as such, even if it is mapped into IPv6.
Address ToAddress(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  Address result{std::string(absl::StripPrefix(host.data(), "::ffff:"))};
  if (!absl::SimpleAtoi(port.data(), &result.port)) result.port = 0;
  return result;
}

absl::StatusOr<Address> EndOf(int socket, int (*get_name)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* end = reinterpret_cast<sockaddr*>(&storage);
  if (get_name(socket, end, &size) != 0) return SystemError("cannot read a socket's address");
  return ToAddress(end, size);
}

void SetOption(const FileDescriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// The connections that a listening socket accepts inherit these options.
FileDescriptor NewTcpSocket(int family) {
  FileDescriptor fd(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd.valid()) SetOption(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  return fd;
}

absl::Status CannotListen(const Address& address) {
  return Unavailable(SystemError("cannot listen on ", address.ToString()).message(),
                     ". Choose another address, or port 0 for any free port.");
}

// Binds a socket to the first address of the host's name.
absl::StatusOr<FileDescriptor> Bind(const Address& address) {
  SK_ASSIGN_OR_RETURN(const Resolved resolved, Resolve(address));
  FileDescriptor fd = NewTcpSocket(resolved->ai_family);
  if (!fd.valid()) return CannotListen(address);
  SetOption(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  if (resolved->ai_family == AF_INET6) SetOption(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(fd.get(), resolved->ai_addr, resolved->ai_addrlen) != 0) return CannotListen(address);
  return fd;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(absl::string_view text) {
  const size_t colon = text.rfind(':');
  absl::string_view host = text.substr(0, colon);
  const bool bracketed = absl::ConsumePrefix(&host, "[") && absl::ConsumeSuffix(&host, "]");
  int port = 0;
  if (colon == absl::string_view::npos || host.empty() ||
      (!bracketed && absl::StrContains(host, ':')) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return Invalid("\"", text, "\" is not an address. Write HOST:PORT, such as 127.0.0.1:7470.");
  }
  return Address{std::string(host), port};
}

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::StatusOr<std::string> LocalHostTowards(const Address& remote) {
  SK_ASSIGN_OR_RETURN(const Resolved resolved, Resolve(remote));
  const FileDescriptor fd(socket(resolved->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (connect(fd.get(), resolved->ai_addr, resolved->ai_addrlen) != 0) {
    return SystemError("cannot reach ", remote.ToString());
  }
  SK_ASSIGN_OR_RETURN(const Address local, LocalAddressOf(fd.get()));
  return local.host;
}

absl::StatusOr<std::string> HostOfInterface(absl::string_view name) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return SystemError("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* at = list; at != nullptr; at = at->ifa_next) {
      if (at->ifa_name != name || !at->ifa_addr || at->ifa_addr->sa_family != family) continue;
      std::string host = ToAddress(at->ifa_addr, sizeof(sockaddr_in6)).host;
      if (!absl::StrContains(host, '%')) return host;  // Others cannot name a link-local address.
    }
  }
  return Invalid("this host has no interface \"", name, "\" with an address.");
}

bool IsClosedPort(const Address& address, absl::Duration timeout) {
  const absl::StatusOr<Resolved> resolved = Resolve(address);
  if (!resolved.ok()) return false;
  const addrinfo& target = **resolved;
  const FileDescriptor fd(socket(target.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const timeval limit = absl::ToTimeval(timeout);
  setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  return connect(fd.get(), target.ai_addr, target.ai_addrlen) != 0 && errno == ECONNREFUSED;
}

absl::StatusOr<bool> IsLoopback(const Address& address) {
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, NumericHosts(address));
  return std::ranges::all_of(
      hosts, [](const std::string& host) { return host == "::1" || host.starts_with("127."); });
}

absl::StatusOr<std::vector<std::string>> NumericHosts(const Address& address) {
  SK_ASSIGN_OR_RETURN(const Resolved resolved, Resolve(address));
  std::vector<std::string> hosts;
  for (const addrinfo* at = resolved.get(); at != nullptr; at = at->ai_next) {
    std::string host = ToAddress(at->ai_addr, at->ai_addrlen).host;
    if (std::ranges::count(hosts, host) == 0) hosts.push_back(std::move(host));
  }
  return hosts;
}

absl::StatusOr<Address> ProbePort(const Address& address) {
  SK_ASSIGN_OR_RETURN(const ReservedPort port, ReservePort(address));
  return port.address;
}

absl::StatusOr<ReservedPort> ReservePort(const Address& address) {
  SK_ASSIGN_OR_RETURN(FileDescriptor fd, Bind(address));
  SK_ASSIGN_OR_RETURN(const Address bound, LocalAddressOf(fd.get()));
  return ReservedPort{{address.host, bound.port}, std::move(fd)};
}

absl::StatusOr<ListeningPort> ListenAt(const Address& address) {
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, NumericHosts(address));
  SK_ASSIGN_OR_RETURN(ReservedPort first, ReservePort(address));
  if (listen(first.socket.get(), SOMAXCONN) != 0) return CannotListen(address);
  ListeningPort port{first.address, {}};
  port.sockets.push_back(std::move(first.socket));
  for (const std::string& host : hosts) {
    // This fails for the address that is bound already, and for those of other machines.
    absl::StatusOr<FileDescriptor> other = Bind({host, port.address.port});
    if (other.ok() && listen(other->get(), SOMAXCONN) == 0) {
      port.sockets.push_back(*std::move(other));
    }
  }
  return port;
}

absl::StatusOr<FileDescriptor> BeginToConnect(const Address& address) {
  SK_ASSIGN_OR_RETURN(const Resolved resolved, Resolve(address));
  FileDescriptor fd = NewTcpSocket(resolved->ai_family);
  if (!fd.valid() ||
      (connect(fd.get(), resolved->ai_addr, resolved->ai_addrlen) != 0 && errno != EINPROGRESS)) {
    return SystemError("cannot connect");
  }
  return fd;
}

absl::StatusOr<Address> LocalAddressOf(int socket) { return EndOf(socket, getsockname); }

absl::StatusOr<Address> RemoteAddressOf(int socket) { return EndOf(socket, getpeername); }

}  // namespace shardkeep
