// Teaches ThreadSanitizer about the system's Abseil and gRPC, which are not built for it. The
// definitions here take the place of theirs, also within those libraries, and call them.
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

#define SK_EXPORT __attribute__((visibility("default")))

extern "C" void AnnotateIgnoreReadsBegin(const char* file, int line);
extern "C" void AnnotateIgnoreReadsEnd(const char* file, int line);

// This suppresses only what those libraries do themselves. Our handlers stay checked.
extern "C" SK_EXPORT const char* __tsan_default_suppressions() {
  return "called_from_lib:libgrpc.so\n"
         "called_from_lib:libgrpc++.so\n"
         "called_from_lib:libgpr.so\n"
         "called_from_lib:libupb.so\n"
         "called_from_lib:libabsl_cord.so\n"
         "called_from_lib:libabsl_cord_internal.so\n"
         "called_from_lib:libabsl_graphcycles_internal.so\n"
         "called_from_lib:libabsl_status.so\n"
         "called_from_lib:libabsl_strings.so\n"
         "called_from_lib:libabsl_synchronization.so\n"
         "called_from_lib:libabsl_time.so\n"
         "called_from_lib:libabsl_time_zone.so\n"
         "thread:libgpr.so\n";
}

namespace {

char streams;  // Its address stands for all of gRPC's streams.

// The library's version of the function that calls this.
__attribute__((noinline)) void* Original() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return dlsym(RTLD_NEXT, caller.dli_sname);
}

// Within a call, Abseil may evaluate any waiter's condition, under a lock that is not seen here.
class Ordering {
 public:
  Ordering(const void* released, const void* acquired) : acquired_(acquired) {
    if (released != nullptr) __tsan_release(const_cast<void*>(released));
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  }
  ~Ordering() {
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    if (acquired_ != nullptr) __tsan_acquire(const_cast<void*>(acquired_));
  }

 private:
  const void* acquired_;
};

}  // namespace

#define SK_FORWARD(released, acquired, Signature, ...)                                       \
  static const auto kOriginal = reinterpret_cast<std::add_pointer_t<Signature>>(Original()); \
  const Ordering ordering(released, acquired);                                               \
  return kOriginal(__VA_ARGS__)

// What a trainer or worker has done before it writes to their stream is seen by whoever reads that.
// Unary calls order nothing here.
extern "C" SK_EXPORT grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops,
                                                           size_t nops, void* tag, void* reserved) {
  static const auto kOriginal = reinterpret_cast<decltype(&grpc_call_start_batch)>(Original());
  if (nops > 0 && ops[nops - 1].op == GRPC_OP_SEND_MESSAGE) __tsan_release(&streams);
  return kOriginal(call, ops, nops, tag, reserved);
}

extern "C" SK_EXPORT grpc_event grpc_completion_queue_pluck(grpc_completion_queue* cq, void* tag,
                                                            gpr_timespec deadline, void* reserved) {
  static const auto kOriginal =
      reinterpret_cast<decltype(&grpc_completion_queue_pluck)>(Original());
  const grpc_event event = kOriginal(cq, tag, deadline, reserved);
  __tsan_acquire(&streams);
  return event;
}

namespace absl {
ABSL_NAMESPACE_BEGIN

SK_EXPORT void Mutex::Lock() { SK_FORWARD(nullptr, this, void(Mutex*), this); }
SK_EXPORT void Mutex::Unlock() { SK_FORWARD(this, nullptr, void(Mutex*), this); }
SK_EXPORT bool Mutex::TryLock() { SK_FORWARD(nullptr, this, bool(Mutex*), this); }
SK_EXPORT void Mutex::LockWhen(const Condition& cond) {
  SK_FORWARD(nullptr, this, void(Mutex*, const Condition&), this, cond);
}
SK_EXPORT bool Mutex::LockWhenWithTimeout(const Condition& cond, Duration timeout) {
  SK_FORWARD(nullptr, this, bool(Mutex*, const Condition&, Duration), this, cond, timeout);
}
SK_EXPORT void Mutex::Await(const Condition& cond) {
  SK_FORWARD(this, this, void(Mutex*, const Condition&), this, cond);
}
SK_EXPORT bool Mutex::AwaitWithTimeout(const Condition& cond, Duration timeout) {
  SK_FORWARD(this, this, bool(Mutex*, const Condition&, Duration), this, cond, timeout);
}
SK_EXPORT void CondVar::Wait(Mutex* mu) { SK_FORWARD(mu, mu, void(CondVar*, Mutex*), this, mu); }
SK_EXPORT bool CondVar::WaitWithTimeout(Mutex* mu, Duration timeout) {
  SK_FORWARD(mu, mu, bool(CondVar*, Mutex*, Duration), this, mu, timeout);
}
SK_EXPORT bool CondVar::WaitWithDeadline(Mutex* mu, Time deadline) {
  SK_FORWARD(mu, mu, bool(CondVar*, Mutex*, Time), this, mu, deadline);
}
SK_EXPORT void Notification::Notify() { SK_FORWARD(this, nullptr, void(Notification*), this); }
SK_EXPORT void Notification::WaitForNotification() const {
  SK_FORWARD(nullptr, this, void(const Notification*), this);
}
SK_EXPORT bool Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  SK_FORWARD(nullptr, this, bool(const Notification*, Duration), this, timeout);
}

ABSL_NAMESPACE_END
}  // namespace absl
