#include "common/net/listener.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "common/base/limits.h"
#include "common/base/logging.h"

namespace shardkeep {
namespace {

constexpr int kAcceptsAtOnce = 64;
constexpr int kPauseMs = 20;
constexpr int kReviewMs = 1000;

int64_t DescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT32_MAX));
}

bool HasCaller(const FileDescriptor& socket) {
  pollfd watched{socket.get(), POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

// A caller gets a second to make itself known. Silence in the system's queue counts towards it, so
// that a long queue of idle connections is cleared in about that time too.
absl::Duration GraceFor(const FileDescriptor& connection) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(connection.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::max(absl::Seconds(1) - absl::Milliseconds(info.tcpi_last_data_recv),
                  absl::Milliseconds(kPauseMs));
}

int16_t EventsFor(Visit::Next next) {
  if (next == Visit::Next::kRead) return POLLIN;
  return next == Visit::Next::kWrite ? POLLOUT : POLLRDHUP;
}

}  // namespace

Listener::Listener(std::vector<FileDescriptor> sockets, Reserve reserve, NewVisit new_visit)
    : sockets_(std::move(sockets)),
      reserve_(reserve),
      new_visit_(std::move(new_visit)),
      thread_([this] { Serve(); }) {}

Listener::~Listener() {
  stopping_ = true;
  // This wakes the thread, and frees the ports even if a forked child has them too.
  for (const FileDescriptor& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
  thread_.join();
}

void Listener::Serve() {
  Intake intake = Intake::kOpen;
  Deadline review(absl::Milliseconds(kReviewMs));
  while (!stopping_) {
    const bool paused = intake == Intake::kPaused;
    std::vector<pollfd> watched;
    for (const Visitor& visitor : visitors_) {
      watched.push_back({visitor.socket.get(), EventsFor(visitor.next), 0});
    }
    for (const FileDescriptor& socket : sockets_) {
      if (!paused) watched.push_back({socket.get(), POLLIN, 0});
    }
    const int timeout_ms = paused ? kPauseMs : visitors_.empty() ? -1 : kReviewMs;
    // It fails if the limit has been lowered below the number of descriptors to watch.
    if (poll(watched.data(), watched.size(), timeout_ms) < 0 && errno != EINTR) {
      if (!CutOffOldest()) absl::SleepFor(absl::Milliseconds(kPauseMs));
      continue;
    }
    const bool all = paused || review.passed();
    if (all) review = Deadline(review.length());
    auto polled = watched.begin();
    for (Visitor& visitor : visitors_) {
      const bool ready = (polled++)->revents != 0;
      if (ready && visitor.next == Visit::Next::kHangUp) {
        visitor.next = Visit::Next::kDone;
      } else if (ready || all) {
        visitor.next = visitor.visit->Advance(visitor.socket);
      }
    }
    visitors_.remove_if([](const Visitor& visitor) { return visitor.next == Visit::Next::kDone; });
    intake = Intake::kOpen;
    for (const FileDescriptor& socket : sockets_) {
      if (AcceptFrom(socket) == Intake::kPaused) intake = Intake::kPaused;
    }
  }
}

Listener::Intake Listener::AcceptFrom(const FileDescriptor& socket) {
  for (int accepted = 0; accepted < kAcceptsAtOnce && HasCaller(socket) && !stopping_; ++accepted) {
    while (!HasRoom()) {
      if (CutOffOldest()) continue;
      if (visitors_.empty() && next_warning_.passed()) {
        LogWarning("new connections must wait, since this process is at its limit of ",
                   DescriptorLimit(), " descriptors. Raise it with `ulimit -n`.");
        next_warning_ = Deadline(absl::Minutes(1));
      }
      return Intake::kPaused;
    }
    FileDescriptor connection(
        accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!connection.valid()) return Intake::kPaused;
    const Deadline grace(GraceFor(connection));
    Visitor visitor{std::move(connection), new_visit_(), grace};
    visitor.next = visitor.visit->Advance(visitor.socket);
    if (visitor.next != Visit::Next::kDone) visitors_.push_back(std::move(visitor));
  }
  return Intake::kOpen;
}

bool Listener::HasRoom() const {
  constexpr int64_t kLargestReserve = 64;
  const int64_t limit = DescriptorLimit();
  const int64_t share = limit / 8;
  if (std::ssize(visitors_) >= std::clamp<int64_t>(share, 1, kMaxMembers)) return false;
  // A new descriptor has the lowest number that is free, so all below it are in use.
  const FileDescriptor lowest(fcntl(sockets_.front().get(), F_DUPFD_CLOEXEC, 0));
  const int64_t reserve = reserve_ == Reserve::kKeep ? std::min(share, kLargestReserve) : 0;
  return lowest.valid() && lowest.get() < limit - reserve;
}

bool Listener::CutOffOldest() {
  if (visitors_.empty() || !visitors_.front().grace.passed()) return false;
  Visitor& oldest = visitors_.front();
  // The visit may have shared the socket, and then closing it would not end the connection.
  if (oldest.visit->Advance(oldest.socket) != Visit::Next::kDone) {
    shutdown(oldest.socket.get(), SHUT_RDWR);
  }
  visitors_.pop_front();
  return true;
}

}  // namespace shardkeep
