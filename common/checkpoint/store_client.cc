#include "common/checkpoint/store_client.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "common/base/paths.h"
#include "common/base/signals.h"
#include "common/checkpoint/files.h"
#include "common/net/local_socket.h"

namespace shardkeep {
namespace {

// The library gives up well before this, unless a store takes bytes very slowly.
constexpr absl::Duration kLongestSilence = absl::Minutes(5);

absl::StatusOr<std::pair<FileDescriptor, FileDescriptor>> SocketPair(int type) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("cannot make a socket");
  }
  return std::pair(FileDescriptor(ends[0]), FileDescriptor(ends[1]));
}

// The Python process. Its input is a socket that brings it connections, and it ends with that.
class StoreProcess {
 public:
  // It is never destroyed, since a save may still be under way as this process exits.
  static StoreProcess& Get() {
    static auto* const process = new StoreProcess;
    return *process;
  }

  // Starts the process anew if it has ended.
  absl::Status HandOver(const FileDescriptor& connection) {
    const absl::MutexLock lock(&mutex_);
    const std::array<std::byte, 1> message{};
    if (input_ && input_->Send(message, connection.get()).ok()) return absl::OkStatus();
    SK_RETURN_IF_ERROR(Start());
    return input_->Send(message, connection.get());
  }

 private:
  absl::Status Start() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (input_) waitpid(pid_, nullptr, WNOHANG);
    input_.reset();
    const char* const chosen = std::getenv("SHARDKEEP_PYTHON");
    SK_ASSIGN_OR_RETURN(std::string python, chosen != nullptr && *chosen != '\0'
                                                ? absl::StatusOr<std::string>(chosen)
                                                : FindCompanion("python3"));
    SK_ASSIGN_OR_RETURN(auto ends, SocketPair(SOCK_SEQPACKET));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends.second.get(), STDIN_FILENO);
    // A signal to all of a job's processes must leave this one to carry out the last save.
    sigset_t blocked;
    sigemptyset(&blocked);
    for (const int signal : kStopSignals) sigaddset(&blocked, signal);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    // The user's files in the working directory must not be taken for modules.
    std::string flag = "-c";
    std::string code =
        "import sys; sys.path = [*filter(None, sys.path)]; "
        "from shardkeep.object_store import serve; serve()";
    const std::array<char*, 4> words = {python.data(), flag.data(), code.data(), nullptr};
    const int error = posix_spawnp(&pid_, words[0], &actions, &attributes, words.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    errno = error;
    if (error != 0)
      return SystemError("cannot run ", python, ", which $SHARDKEEP_PYTHON can replace");
    input_.emplace(std::move(ends.first));
    return absl::OkStatus();
  }

  absl::Mutex mutex_;
  pid_t pid_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<LocalSocket> input_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<StoreClient> StoreClient::Connect(std::string url) {
  SK_ASSIGN_OR_RETURN(auto ends, SocketPair(SOCK_STREAM));
  const timeval timeout = absl::ToTimeval(kLongestSilence);
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(ends.first.get(), SOL_SOCKET, option, &timeout, sizeof timeout);
  }
  SK_RETURN_IF_ERROR(WithContext("cannot reach " + url, StoreProcess::Get().HandOver(ends.second)));
  return StoreClient(std::move(url), std::move(ends.first));
}

absl::StatusOr<nlohmann::json> StoreClient::Call(absl::string_view name,
                                                 const nlohmann::json& arguments,
                                                 std::span<const std::byte> sent,
                                                 std::span<std::byte> received) {
  const nlohmann::json request = {
      {"call", std::string(name)}, {"url", url_}, {"arguments", arguments}};
  std::string text = request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  std::array<uint64_t, 2> sizes = {text.size(), sent.size()};
  SK_RETURN_IF_ERROR(Send(BytesOf(sizes)));
  SK_RETURN_IF_ERROR(Send(BytesIn(text)));
  SK_RETURN_IF_ERROR(Send(sent));
  SK_RETURN_IF_ERROR(Receive(BytesOf(sizes)));
  text.resize(sizes[0]);
  SK_RETURN_IF_ERROR(Receive(BytesIn(text)));
  nlohmann::json answer = nlohmann::json::parse(text);
  if (answer.contains("code")) {
    return absl::Status(answer["code"].get<absl::StatusCode>(),
                        answer["message"].get<std::string>());
  }
  if (sizes[1] != received.size()) return Damaged(url_, " is truncated");
  SK_RETURN_IF_ERROR(Receive(received));
  return std::move(answer["result"]);
}

absl::Status StoreClient::Send(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return Broken();
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
  return absl::OkStatus();
}

absl::Status StoreClient::Receive(std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    errno = 0;
    const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (count <= 0 && errno != EINTR) return Broken();
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
  }
  return absl::OkStatus();
}

absl::Status StoreClient::Broken() {
  const bool silent = errno == EAGAIN;
  socket_ = FileDescriptor();
  if (silent) {
    return Unavailable(url_, " has not answered for ", absl::FormatDuration(kLongestSilence),
                       ". Check the store, and the network.");
  }
  return Unavailable("the Python process that reaches ", url_, " has ended. If it cannot start, ",
                     "set $SHARDKEEP_PYTHON to a Python that has Shardkeep installed.");
}

}  // namespace shardkeep
