#include "worker/collectives/gloo_link.h"

#include <netinet/in.h>

#include <thread>

#include "absl/synchronization/notification.h"
#include "common/device/cpu_device.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

absl::Status ConnectOneOfTwo(int self, Rendezvous& rendezvous, const Interrupt& interrupt) {
  CpuDevice device;
  const auto arena = Must(device.AllocateShared(1));
  Links links(2);
  return ConnectGloo({.members = {{0, false}, {1, false}},
                      .self = self,
                      .uses_gloo = true,
                      .host = "127.0.0.2",
                      .connect_timeout = absl::Hours(1),
                      .collective_timeout = absl::Hours(1),
                      .device = device,
                      .arena = arena.get(),
                      .rendezvous = rendezvous,
                      .interrupt = interrupt},
                     "gloo", links);
}

// Of two members, one publishes its address and then does not connect.
class AbsentPeerRendezvous final : public Rendezvous {
 public:
  explicit AbsentPeerRendezvous(int absent) : absent_(absent) {}

  absl::Status Put(const std::string& key, const std::string& value) override {
    const absl::MutexLock lock(&mutex_);
    values_[key] = value;
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    if (std::this_thread::get_id() != present_) {
      over.WaitForNotification();
      return Aborted("it has given up");
    }
    const auto published = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return values_.size() == 2; };
    const absl::MutexLock lock(&mutex_, absl::Condition(&published));
    if (key.ends_with('1')) met.Notify();
    return values_.at(key);
  }

  absl::Status Connect(bool present, const Interrupt& interrupt) {
    return ConnectOneOfTwo(present ? 1 - absent_ : absent_, *this, interrupt);
  }

  absl::Notification met;
  absl::Notification over;

 private:
  const int absent_;
  const std::thread::id present_ = std::this_thread::get_id();
  absl::Mutex mutex_;
  std::map<std::string, std::string> values_ ABSL_GUARDED_BY(mutex_);
};

// Gloo lets the member with the lower port wait for the other, so several tries meet both roles.
TEST(GlooLink, AnInterruptEndsTheWaitForAPeerThatNeverConnects) {
  int interrupted = 0;
  for (int attempt = 0; attempt < 40; ++attempt) {
    AbsentPeerRendezvous rendezvous(attempt % 2);
    const Interrupt interrupt;
    const std::jthread absent(
        [&] { EXPECT_ERROR(rendezvous.Connect(false, Interrupt()), "given up"); });
    const std::jthread interrupter([&] {
      rendezvous.met.WaitForNotification();
      interrupt.Raise();
    });
    interrupted += rendezvous.Connect(true, interrupt).ok() ? 0 : 1;
    rendezvous.over.Notify();
  }
  EXPECT_GT(interrupted, 0);
}

// Stands for a member whose address is the lower one, so that Gloo has it accept the connection.
class ListeningPeerRendezvous final : public Rendezvous {
 public:
  ListeningPeerRendezvous() {
    auto* address = reinterpret_cast<sockaddr*>(&address_);
    socklen_t size = sizeof address_;
    EXPECT_EQ(bind(listener_.get(), address, size), 0);
    EXPECT_EQ(getsockname(listener_.get(), address, &size), 0);
    EXPECT_EQ(listen(listener_.get(), 1), 0);
  }

  absl::Status Put(const std::string& /*key*/, const std::string& value) override {
    published_ = value;
    std::memcpy(&published_[value.size() / 2], &address_, sizeof address_);
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> Get(const std::string& /*key*/) override { return published_; }

  // Gloo asks for the peer's name when it accepts a connection, and throws if there is none.
  bool AcceptsAConnectionWithAName() const {
    const FileDescriptor accepted(accept(listener_.get(), nullptr, nullptr));
    sockaddr_storage name{};
    socklen_t size = sizeof name;
    return getpeername(accepted.get(), reinterpret_cast<sockaddr*>(&name), &size) == 0;
  }

 private:
  const FileDescriptor listener_{socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0)};
  sockaddr_in address_{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  std::string published_;
};

TEST(GlooLink, DroppingALinkDoesNotResetAConnectionThatThePeerHasYetToAccept) {
  ListeningPeerRendezvous rendezvous;
  EXPECT_OK(ConnectOneOfTwo(1, rendezvous, Interrupt()));  // This also drops the link.
  EXPECT_TRUE(rendezvous.AcceptsAConnectionWithAName());
}

}  // namespace
}  // namespace shardkeep
