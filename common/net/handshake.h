// Makes TCP connections between members of a job, on which both ends have proved that they know its
// token. The token does not travel, and a caller learns nothing before it has given its own proof:
//
//   listener: a random challenge
//   caller:   its index, a challenge of its own, and a signature of all three
//   listener: another signature of them
//
// The key is the token together with a random ticket in the listener's invitation. The ticket ties
// a proof to one listener. Invitations go through the coordinator, so it also guards the links of a
// job that has certificates and no token.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "common/net/listener.h"
#include "common/net/local_socket.h"

namespace shardkeep {

// One member's side. The connections that it returns are non-blocking.
class Handshakes {
 public:
  // `interrupt` ends all waits, and must outlive this.
  Handshakes(std::string token, int self, const Interrupt& interrupt)
      : token_(std::move(token)), self_(self), interrupt_(interrupt) {}

  // Starts to accept these members on `host`, and returns the invitation that they need. Any other
  // caller is dropped, and disturbs nothing.
  absl::StatusOr<std::string> Invite(const std::string& host, std::set<int> callers);
  // Connects to the member that has made the invitation.
  absl::StatusOr<FileDescriptor> Call(const std::string& invitation,
                                      const Deadline& deadline) const;
  // Waits for all who were invited, and stops listening.
  absl::StatusOr<std::map<int, FileDescriptor>> AwaitCallers(const Deadline& deadline);

 private:
  class Answer;

  const std::string token_;
  const int self_;
  const Interrupt& interrupt_;
  const Interrupt all_arrived_;
  // Only the listener's thread uses these three while it runs.
  std::string key_;
  std::set<int> expected_;
  std::map<int, FileDescriptor> arrived_;
  std::optional<Listener> listener_;
};

}  // namespace shardkeep
