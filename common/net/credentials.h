// Who may call a TCP gRPC port, and about which jobs. docs/security.md is the guide.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/net/address.h"

namespace shardkeep {

// The jobs that a caller may read and change.
struct Scope {
  bool Covers(absl::string_view job) const;
  absl::Status Check(absl::string_view job) const;

  // A caller with both a token and a certificate has only what both give. Each list is of one.
  std::vector<std::vector<std::string>> limits;
};

// What a process shows to others, and demands of them.
struct Credentials {
  // The DNS names by which certificates say who they are of.
  static constexpr const char* kCoordinatorName = "coordinator.shardkeep";
  static constexpr const char* kAdminName = "admin.shardkeep";
  static std::string NameOfJob(absl::string_view job);

  static std::string NewSecret();

  bool tls() const { return !certificate.empty(); }
  bool any() const { return tls() || !token.empty(); }

  // With the job's token in place of a secret. No other token can be made from that.
  Credentials ForJob(absl::string_view job) const;
  // Takes what a caller has shown: its token, and the names in its verified certificate.
  absl::StatusOr<Scope> Admit(absl::string_view shown, const std::vector<std::string>& names) const;
  absl::Status CheckMayListen(const Address& address) const;
  absl::Status CheckFitsJob(absl::string_view job) const;

  // A secret, which opens all jobs, or one job's token.
  std::string token;
  // In PEM; all three or none.
  std::string authority;
  std::string certificate;
  std::string key;
  bool insecure = false;
};

}  // namespace shardkeep
