#include "common/net/local_socket.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "common/base/clock.h"
#include "common/base/ids.h"

namespace shardkeep {
namespace {

sockaddr_un AbstractAddress(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

FileDescriptor NewSocket() {
  return FileDescriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

bool IsSameUser(const FileDescriptor& fd) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(fd.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

// A message header with room for one descriptor.
struct Envelope {
  Envelope(void* data, size_t size) : payload{data, size} {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec payload;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Interrupt::Interrupt() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

void Interrupt::Raise() const { eventfd_write(event_.get(), 1); }

bool Interrupt::raised() const {
  pollfd watched{event_.get(), POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

absl::Status AwaitReadable(int fd, absl::Duration timeout, const Interrupt& interrupt) {
  std::array<pollfd, 2> watched{{{fd, POLLIN, 0}, {interrupt.descriptor(), POLLIN, 0}}};
  const Deadline deadline(timeout);
  while (true) {
    const timespec left = absl::ToTimespec(deadline.left());
    const int ready = ppoll(watched.data(), watched.size(), &left, nullptr);
    if (ready == 0) return TimedOut("nothing came for ", absl::FormatDuration(timeout));
    if (ready > 0) {
      return watched[1].revents != 0 ? absl::CancelledError("interrupted") : absl::OkStatus();
    }
    if (errno != EINTR) return SystemError("cannot wait");
  }
}

absl::StatusOr<LocalSocket> LocalSocket::Connect(const std::string& name) {
  FileDescriptor fd = NewSocket();
  const sockaddr_un address = AbstractAddress(name);
  if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return SystemError("cannot connect to a local socket");
  }
  if (!IsSameUser(fd)) return Refused("the other process belongs to another user");
  return LocalSocket(std::move(fd));
}

absl::Status LocalSocket::Send(std::span<const std::byte> message, int descriptor) const {
  Envelope envelope(const_cast<std::byte*>(message.data()), message.size());
  if (descriptor >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  } else {
    envelope.header.msg_controllen = 0;
  }
  // No protocol has more than two messages unanswered, so the socket's buffer is never full.
  if (sendmsg(fd_.get(), &envelope.header, MSG_NOSIGNAL) < 0) return SystemError("cannot send");
  return absl::OkStatus();
}

absl::StatusOr<FileDescriptor> LocalSocket::Receive(std::span<std::byte> message,
                                                    absl::Duration timeout,
                                                    const Interrupt& interrupt) const {
  SK_RETURN_IF_ERROR(AwaitReadable(fd_.get(), timeout, interrupt));
  Envelope envelope(message.data(), message.size());
  const ssize_t size = recvmsg(fd_.get(), &envelope.header, MSG_CMSG_CLOEXEC | MSG_TRUNC);
  if (size < 0) return SystemError("cannot receive");
  if (size == 0) return Unavailable("the connection was closed");
  int received = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
      rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&received, CMSG_DATA(rights), sizeof received);
  }
  FileDescriptor descriptor(received);
  if (size != std::ssize(message)) return Invalid("a message has the wrong size");
  return descriptor;
}

absl::StatusOr<LocalListener> LocalListener::Create() {
  FileDescriptor fd = NewSocket();
  std::string name = absl::StrCat("shardkeep-", absl::Hex(RandomId()));
  const sockaddr_un address = AbstractAddress(name);
  if (bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0) {
    return SystemError("cannot listen on a local socket");
  }
  return LocalListener(std::move(fd), std::move(name));
}

absl::StatusOr<LocalSocket> LocalListener::Accept(absl::Duration timeout,
                                                  const Interrupt& interrupt) const {
  const Deadline deadline(timeout);
  while (true) {
    SK_RETURN_IF_ERROR(AwaitReadable(fd_.get(), deadline.left(), interrupt));
    FileDescriptor fd(accept4(fd_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!fd.valid()) return SystemError("cannot accept a local connection");
    if (IsSameUser(fd)) return LocalSocket(std::move(fd));
  }
}

}  // namespace shardkeep
