#pragma once

#include <string>

#include "common/net/credential_flags.h"

namespace shardkeep {

struct TokenOptions {
  void AddTo(Flags& flags);

  std::string job;
  std::string output;
  CredentialFlags credentials;
};

absl::Status PrintToken(const TokenOptions& options);

}  // namespace shardkeep
