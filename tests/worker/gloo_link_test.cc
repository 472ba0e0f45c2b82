#include "worker/collectives/gloo_link.h"

#include <thread>

#include "absl/synchronization/notification.h"
#include "common/device/cpu_device.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

// Of two members, one publishes its address and then does not connect.
class HalfAMeeting final : public Rendezvous {
 public:
  explicit HalfAMeeting(int absent) : absent_(absent) {}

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
    if (key.ends_with("1")) met.Notify();
    return values_.at(key);
  }

  absl::Status Connect(bool present, const Interrupt& interrupt) {
    CpuDevice device;
    const auto arena = Must(device.AllocateShared(1));
    Links links(2);
    return ConnectGloo({.members = {{0, false}, {1, false}},
                        .self = present ? 1 - absent_ : absent_,
                        .uses_gloo = true,
                        .host = "127.0.0.1",
                        .connect_timeout = absl::Hours(1),
                        .collective_timeout = absl::Hours(1),
                        .device = device,
                        .arena = arena.get(),
                        .rendezvous = *this,
                        .interrupt = interrupt},
                       "gloo", links);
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
    HalfAMeeting meeting(attempt % 2);
    const Interrupt interrupt;
    const std::jthread absent(
        [&] { EXPECT_ERROR(meeting.Connect(false, Interrupt()), "given up"); });
    const std::jthread interrupter([&] {
      meeting.met.WaitForNotification();
      interrupt.Raise();
    });
    interrupted += meeting.Connect(true, interrupt).ok() ? 0 : 1;
    meeting.over.Notify();
  }
  EXPECT_GT(interrupted, 0);
}

}  // namespace
}  // namespace shardkeep
