#include "worker/collectives/gloo_link.h"

#include <sys/socket.h>

#include <thread>

#include "common/device/cpu_device.h"
#include "common/net/address.h"
#include "common/net/handshake.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

constexpr const char* kLinkToken = "the token of the job";

// Connects members 0 and 1, of which 0 listens.
class GlooLinkTest : public testing::Test, public Rendezvous {
 protected:
  absl::Status Put(const std::string& key, const std::string& value) override {
    const absl::MutexLock lock(&mutex_);
    values_[key] = value;
    return absl::OkStatus();
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    const auto published = [&]()
                               ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return values_.contains(key); };
    const absl::MutexLock lock(&mutex_, absl::Condition(&published));
    return values_.at(key);
  }

  absl::Status ConnectAs(int self, const std::string& token = kLinkToken) {
    CpuDevice device;
    return ConnectGloo({.members = {{0, false}, {1, false}},
                        .self = self,
                        .uses_gloo = true,
                        .host = "127.0.0.2",
                        .connect_timeout = absl::Hours(1),
                        .collective_timeout = absl::Hours(1),
                        .device = device,
                        .arena = nullptr,
                        .rendezvous = *this,
                        .interrupt = interrupt_,
                        .token = token},
                       "gloo", links_[self]);
  }

  Address ListeningAddress() {
    const std::string invitation = Must(Get("gloo/0"));
    return Must(Address::Parse(invitation.substr(0, invitation.find(' '))));
  }

  // Listens in member 0's place.
  ListeningPort StandInForTheListener() {
    ListeningPort port = Must(ListenAt({"127.0.0.1", 0}));
    EXPECT_OK(Put("gloo/0", port.address.ToString() + " ticket"));
    return port;
  }

  static void AwaitBytes(const FileDescriptor& socket) {
    EXPECT_OK(AwaitReadable(socket.get(), absl::Hours(1), Interrupt()));
  }

  static void SendNonsense(const FileDescriptor& socket, size_t bytes) {
    EXPECT_EQ(send(socket.get(), std::string(bytes, '1').data(), bytes, MSG_NOSIGNAL), bytes);
  }

  void ExpectASwap() {
    std::array<int, 2> sent = {10, 11};
    std::array<int, 2> received = {};
    for (const int self : {0, 1}) {
      EXPECT_OK(links_[self][1 - self]->Post({}, BytesOf(sent[self]), BytesOf(received[1 - self])));
    }
    for (const int self : {0, 1}) {
      Link& link = *links_[self][1 - self];
      Must(link.AwaitPeer());
      Must(link.Receive());
      EXPECT_OK(link.Drain());
    }
    EXPECT_EQ(received, sent);
  }

  const Interrupt interrupt_;

 private:
  std::array<Links, 2> links_ = {Links(2), Links(2)};
  absl::Mutex mutex_;
  std::map<std::string, std::string> values_ ABSL_GUARDED_BY(mutex_);
};

TEST_F(GlooLinkTest, AnInterruptEndsTheWaitForAPeerThatNeverCalls) {
  EXPECT_OK(Put("gloo/1", ""));
  const std::jthread listener([&] { EXPECT_TRUE(absl::IsCancelled(ConnectAs(0))); });
  ListeningAddress();
  interrupt_.Raise();
}

TEST_F(GlooLinkTest, AnInterruptEndsTheWaitForAPeerThatNeverAnswers) {
  const ListeningPort port = StandInForTheListener();
  const std::jthread caller([&] { EXPECT_TRUE(absl::IsCancelled(ConnectAs(1))); });
  AwaitBytes(port.sockets.front());
  interrupt_.Raise();
}

TEST_F(GlooLinkTest, CallersWithoutTheTokenGetNoLinkAndDisturbNothing) {
  std::jthread listener([&] { EXPECT_OK(ConnectAs(0)); });
  const Address address = ListeningAddress();
  std::vector<FileDescriptor> idle;
  for (const size_t bytes : {0, 1, 136, 5000}) {
    for (const bool resets : {false, true}) {
      FileDescriptor stranger = Must(BeginToConnect(address));
      AwaitBytes(stranger);
      SendNonsense(stranger, bytes);
      const linger reset{1, 0};
      setsockopt(stranger.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
      if (!resets) idle.push_back(std::move(stranger));
    }
  }
  EXPECT_ERROR(ConnectAs(1, "the token of another job"), "has another token");
  const Handshakes without_ticket(kLinkToken, 1, interrupt_);
  EXPECT_ERROR(without_ticket.Call(address.ToString() + " guess", Deadline(absl::Hours(1))),
               "has another token");
  EXPECT_OK(ConnectAs(1));
  listener.join();
  ExpectASwap();
}

TEST_F(GlooLinkTest, AListenerWithoutTheTokenGetsNoLinkAndDoesNotSeeIt) {
  const ListeningPort port = StandInForTheListener();
  const std::jthread caller([&] { EXPECT_ERROR(ConnectAs(1), "does not know the job's token"); });
  AwaitBytes(port.sockets.front());
  const FileDescriptor socket(accept(port.sockets.front().get(), nullptr, nullptr));
  SendNonsense(socket, 64);
  std::string heard(136, '\0');
  EXPECT_EQ(recv(socket.get(), heard.data(), heard.size(), MSG_WAITALL), heard.size());
  EXPECT_EQ(heard.find(kLinkToken), std::string::npos);
  EXPECT_EQ(send(socket.get(), &heard[72], 64, MSG_NOSIGNAL), 64);  // The caller's own proof.
}

}  // namespace
}  // namespace shardkeep
