// Who may call a TCP gRPC port, and about which jobs. docs/security.md is the guide.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/net/address.h"

namespace shardkeep {

inline constexpr size_t kSignatureBytes = 64;

// Returns the HMAC-SHA256 in hexadecimal.
std::string Sign(absl::string_view key, absl::string_view message);
bool EqualInConstantTime(absl::string_view a, absl::string_view b);

// What a call needs of its caller.
enum class Right { kEverything, kReadWeights };

// The jobs that a caller may use.
struct Scope {
  bool Covers(absl::string_view job) const;
  absl::Status Check(absl::string_view job) const;

  // One list of jobs for each credential that limits the caller. A job must be in all of them.
  std::vector<std::vector<std::string>> limits;
  std::optional<std::string> user;  // If set, a job must also be this user's.
};

// The token and the certificates that a process presents to others, and checks them against.
struct Credentials {
  // The DNS names that say whom a certificate belongs to.
  static constexpr const char* kCoordinatorName = "coordinator.shardkeep";
  static constexpr const char* kAdminName = "admin.shardkeep";
  static std::string NameOfJob(absl::string_view job);

  static constexpr size_t kSecretBytes = 64;
  static std::string NewSecret();

  bool tls() const { return !certificate.empty(); }
  bool any() const { return tls() || !token.empty(); }
  // Whether the user has neither given a credential nor asked to do without.
  bool unset() const { return !any() && !insecure; }

  // Returns a copy with a token that opens the jobs whose names have `user` after the first "@".
  Credentials ForUser(absl::string_view user) const;
  // Returns a copy with the job's token in place of a wider one. It opens no other job.
  Credentials ForJob(absl::string_view job) const;
  // Returns a copy with a token that can only read that job's weights.
  Credentials ForReading(absl::string_view job) const;
  // Returns the jobs that a caller may use, from its token and its verified certificate's names.
  absl::StatusOr<Scope> Admit(absl::string_view shown, const std::vector<std::string>& names,
                              Right needed = Right::kEverything) const;
  absl::Status CheckMayListen(const Address& address) const;
  absl::Status CheckFitsJob(absl::string_view job) const;
  bool has_secret() const;

  // A secret, which opens all jobs, or one user's token, or one job's, or a read-only one.
  std::string token;
  // The paths of three files in PEM, or none. They are read again when they change.
  std::string authority;
  std::string certificate;
  std::string key;
  bool insecure = false;
};

}  // namespace shardkeep
