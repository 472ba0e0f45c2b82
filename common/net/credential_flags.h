#pragma once

#include <map>
#include <string>

#include "common/base/flags.h"
#include "common/net/credentials.h"

namespace shardkeep {

// The flags by which every program gets its Credentials.
class CredentialFlags {
 public:
  // For a program that `listens`, there is also --insecure.
  void AddTo(Flags& flags, bool listens);
  absl::StatusOr<Credentials> Load() const;
  // The environment variables that give a child process the same credentials, but with this token.
  std::map<std::string, std::string> Variables(const std::string& token) const;

 private:
  std::string token_;
  std::string token_file_;
  std::string authority_file_;
  std::string certificate_file_;
  std::string key_file_;
  bool insecure_ = false;
};

}  // namespace shardkeep
