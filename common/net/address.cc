#include "common/net/address.h"

#include <netdb.h>
#include <sys/socket.h>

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
  const int error =
      getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), nullptr, &found);
  if (error != 0) {
    return Unavailable("cannot resolve \"", address.host, "\": ", gai_strerror(error),
                       ". Check the host's name.");
  }
  return Resolved(found, freeaddrinfo);
}

absl::StatusOr<Address> BoundAddress(const FileDescriptor& fd) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* bound = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getsockname(fd.get(), bound, &size) != 0 ||
      getnameinfo(bound, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return SystemError("cannot read a socket's address");
  }
  return Address{host.data(), std::stoi(port.data())};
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
  SK_ASSIGN_OR_RETURN(const Address local, BoundAddress(fd));
  return local.host;
}

absl::StatusOr<bool> IsLoopback(const Address& address) {
  SK_ASSIGN_OR_RETURN(const Resolved resolved, Resolve(address));
  for (const addrinfo* at = resolved.get(); at != nullptr; at = at->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    getnameinfo(at->ai_addr, at->ai_addrlen, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    const absl::string_view host = absl::StripPrefix(text.data(), "::ffff:");
    if (host != "::1" && !absl::StartsWith(host, "127.")) return false;
  }
  return true;
}

absl::StatusOr<Address> ProbePort(const Address& address) {
  SK_ASSIGN_OR_RETURN(const ReservedPort port, ReservePort(address));
  return port.address;
}

absl::StatusOr<ReservedPort> ReservePort(const Address& address) {
  SK_ASSIGN_OR_RETURN(const Resolved resolved, Resolve(address));
  FileDescriptor fd(socket(resolved->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(fd.get(), resolved->ai_addr, resolved->ai_addrlen) != 0) {
    return Unavailable(SystemError("cannot listen on ", address.ToString()).message(),
                       ". Choose another address, or port 0 for any free port.");
  }
  SK_ASSIGN_OR_RETURN(const Address bound, BoundAddress(fd));
  return ReservedPort{{address.host, bound.port}, std::move(fd)};
}

void WakeServer(const Address& address) {
  const absl::StatusOr<Resolved> resolved = Resolve(address);
  if (!resolved.ok()) return;
  const addrinfo& target = **resolved;
  const FileDescriptor fd(socket(target.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  std::ignore = connect(fd.get(), target.ai_addr, target.ai_addrlen);
}

}  // namespace shardkeep
