#include "common/net/handshake.h"

#include <sys/socket.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/net/address.h"
#include "common/net/credentials.h"

namespace shardkeep {
namespace {

// All messages are text of a fixed size, so that no byte that follows the last one is read.
constexpr size_t kChallengeBytes = Credentials::kSecretBytes;
constexpr int kIndexBytes = 8;
constexpr size_t kClaimBytes = kIndexBytes + kChallengeBytes;

// `claim` is the caller's index and challenge.
std::string Proof(absl::string_view key, absl::string_view role, absl::string_view challenge,
                  absl::string_view claim) {
  return Sign(key, absl::StrCat(role, challenge, claim));
}

// A new connection's buffer has room for all of a handshake.
absl::Status SendText(const FileDescriptor& socket, absl::string_view text) {
  const ssize_t sent = send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL);
  return sent == std::ssize(text) ? absl::OkStatus() : SystemError("cannot send");
}

// Appends what has arrived to `text`, up to `size` bytes in all.
absl::Status ReceiveSome(const FileDescriptor& socket, size_t size, std::string& text) {
  std::string part(size - text.size(), '\0');
  const ssize_t received = recv(socket.get(), part.data(), part.size(), 0);
  if (received == 0) return Unavailable("it has given up, or has another token");
  if (received < 0) return errno == EAGAIN ? absl::OkStatus() : SystemError("no connection");
  text.append(part, 0, received);
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReceiveText(const FileDescriptor& socket, size_t size,
                                        const Deadline& deadline, const Interrupt& interrupt) {
  std::string text;
  while (text.size() < size) {
    SK_RETURN_IF_ERROR(AwaitReadable(socket.get(), deadline.left(), interrupt));
    SK_RETURN_IF_ERROR(ReceiveSome(socket, size, text));
  }
  return text;
}

// A timeout here is a failure to connect, and not a wait that its caller may repeat.
absl::Status Unconnected(absl::string_view context, const absl::Status& status) {
  if (absl::IsCancelled(status)) return status;
  return Unavailable(context, ": ",
                     absl::IsDeadlineExceeded(status) ? "timed out" : status.message());
}

}  // namespace

// The listener's side of one handshake.
class Handshakes::Answer final : public Visit {
 public:
  explicit Answer(Handshakes& owner) : owner_(owner) {}

  Next Advance(FileDescriptor& socket) override {
    if (challenge_.empty()) {
      challenge_ = Credentials::NewSecret();
      if (!SendText(socket, challenge_).ok()) return Next::kDone;
    }
    constexpr size_t kBytes = kClaimBytes + kSignatureBytes;
    if (!ReceiveSome(socket, kBytes, received_).ok()) return Next::kDone;
    if (received_.size() < kBytes) return Next::kRead;
    const std::string claim = received_.substr(0, kClaimBytes);
    int caller = 0;
    if (EqualInConstantTime(received_.substr(kClaimBytes),
                            Proof(owner_.key_, "caller", challenge_, claim)) &&
        absl::SimpleAtoi(claim.substr(0, kIndexBytes), &caller) &&
        owner_.expected_.contains(caller) &&
        SendText(socket, Proof(owner_.key_, "listener", challenge_, claim)).ok()) {
      owner_.arrived_[caller] = std::move(socket);
      owner_.expected_.erase(caller);
      if (owner_.expected_.empty()) owner_.all_arrived_.Raise();
    }
    return Next::kDone;
  }

 private:
  Handshakes& owner_;
  std::string challenge_;
  std::string received_;
};

absl::StatusOr<std::string> Handshakes::Invite(const std::string& host, std::set<int> callers) {
  if (callers.empty()) return "";
  SK_ASSIGN_OR_RETURN(ListeningPort port, ListenAt({host, 0}));
  // The host's name may mean something else to the callers.
  SK_ASSIGN_OR_RETURN(const Address address, LocalAddressOf(port.sockets.front().get()));
  const std::string ticket = Credentials::NewSecret();
  key_ = ticket + token_;
  expected_ = std::move(callers);
  listener_.emplace(std::move(port.sockets), Listener::Reserve::kUse,
                    [this] { return std::make_unique<Answer>(*this); });
  return absl::StrCat(address.ToString(), " ", ticket);
}

absl::StatusOr<FileDescriptor> Handshakes::Call(const std::string& invitation,
                                                const Deadline& deadline) const {
  const std::pair<std::string, std::string> parts = absl::StrSplit(invitation, ' ');
  const std::string key = parts.second + token_;
  const auto call = [&]() -> absl::StatusOr<FileDescriptor> {
    SK_ASSIGN_OR_RETURN(const Address address, Address::Parse(parts.first));
    SK_ASSIGN_OR_RETURN(FileDescriptor socket, BeginToConnect(address));
    SK_ASSIGN_OR_RETURN(const std::string challenge,
                        ReceiveText(socket, kChallengeBytes, deadline, interrupt_));
    const std::string claim =
        absl::StrFormat("%0*d%s", kIndexBytes, self_, Credentials::NewSecret());
    SK_RETURN_IF_ERROR(SendText(socket, claim + Proof(key, "caller", challenge, claim)));
    SK_ASSIGN_OR_RETURN(const std::string proof,
                        ReceiveText(socket, kSignatureBytes, deadline, interrupt_));
    if (EqualInConstantTime(proof, Proof(key, "listener", challenge, claim))) return socket;
    return Unavailable("it does not know the job's token");
  };
  absl::StatusOr<FileDescriptor> socket = call();
  if (socket.ok()) return socket;
  return Unconnected("the peer at " + parts.first, socket.status());
}

absl::StatusOr<std::map<int, FileDescriptor>> Handshakes::AwaitCallers(const Deadline& deadline) {
  if (!listener_) return std::move(arrived_);
  const absl::Status status = AwaitReadable(all_arrived_.descriptor(), deadline.left(), interrupt_);
  listener_.reset();
  if (status.ok()) return std::move(arrived_);
  return Unconnected(absl::StrCat("waiting for ", expected_.size(), " peer(s) to call"), status);
}

}  // namespace shardkeep
