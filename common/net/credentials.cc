#include "common/net/credentials.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr absl::string_view kJobSuffix = ".job.shardkeep";
constexpr absl::string_view kReaderSuffix = ".reader.shardkeep";
constexpr absl::string_view kReaderKind = "reader";
constexpr absl::string_view kUserKind = "user";

// A token is its kind, ".", a name in base 64, ".", and an HMAC under the next wider credential.
// From the widest on, those are the secret, a user's token, a job's, and a read-only one.
std::optional<std::string> NameIn(absl::string_view token, absl::string_view kind) {
  const std::vector<absl::string_view> parts = absl::StrSplit(token, '.');
  std::string name;
  if (parts.size() != 3 || parts[0] != kind || !absl::WebSafeBase64Unescape(parts[1], &name)) {
    return std::nullopt;
  }
  return name;
}

std::optional<std::string> JobOf(absl::string_view token) {
  const std::optional<std::string> job = NameIn(token, "job");
  return job ? job : NameIn(token, kReaderKind);
}

std::optional<std::string> OwnerOf(absl::string_view job) {
  const size_t at = job.find('@');
  return at == absl::string_view::npos ? std::nullopt
                                       : std::optional<std::string>(job.substr(at + 1));
}

bool IsReadOnly(absl::string_view token) { return NameIn(token, kReaderKind).has_value(); }

std::string TokenOf(const std::string& secret, absl::string_view job) {
  return absl::StrCat("job.", absl::WebSafeBase64Escape(job), ".", Sign(secret, job));
}

}  // namespace

std::string Sign(absl::string_view key, absl::string_view message) {
  std::array<unsigned char, kSignatureBytes / 2> mac{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(), mac.data(),
           nullptr) == nullptr) {
    std::abort();  // Zeros would be a signature that anyone can guess.
  }
  return absl::BytesToHexString({reinterpret_cast<char*>(mac.data()), mac.size()});
}

bool EqualInConstantTime(absl::string_view a, absl::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

bool Scope::Covers(absl::string_view job) const {
  if (user && OwnerOf(job) != user) return false;
  return std::ranges::all_of(limits, [&](const std::vector<std::string>& jobs) {
    return std::find(jobs.begin(), jobs.end(), job) != jobs.end();
  });
}

absl::Status Scope::Check(absl::string_view job) const {
  if (Covers(job)) return absl::OkStatus();
  return absl::UnauthenticatedError(
      "the credential is not for that job. Use the job's own token or certificate.");
}

std::string Credentials::NameOfJob(absl::string_view job) { return absl::StrCat(job, kJobSuffix); }

std::string Credentials::NewSecret() {
  std::array<char, kSecretBytes / 2> bytes{};
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size()) != 1) std::abort();
  return absl::BytesToHexString({bytes.data(), bytes.size()});
}

bool Credentials::has_secret() const {
  return !token.empty() && !JobOf(token) && !NameIn(token, kUserKind);
}

Credentials Credentials::ForUser(absl::string_view user) const {
  Credentials narrowed = *this;
  if (!has_secret()) return narrowed;
  // The secret signs no job's name that has an "@", so this is no job's signature.
  narrowed.token = absl::StrCat(kUserKind, ".", absl::WebSafeBase64Escape(user), ".",
                                Sign(token, absl::StrCat("@", user)));
  return narrowed;
}

Credentials Credentials::ForJob(absl::string_view job) const {
  const std::optional<std::string> owner = OwnerOf(job);
  Credentials narrowed = owner ? ForUser(*owner) : *this;
  if (owner ? NameIn(narrowed.token, kUserKind) == owner : has_secret()) {
    narrowed.token = TokenOf(narrowed.token, job);
  }
  return narrowed;
}

Credentials Credentials::ForReading(absl::string_view job) const {
  Credentials narrowed = ForJob(job);
  if (token.empty() || IsReadOnly(token)) return narrowed;
  const std::string subject = absl::StrCat(kReaderKind, ".", absl::WebSafeBase64Escape(job));
  narrowed.token = absl::StrCat(subject, ".", Sign(narrowed.token, subject));
  return narrowed;
}

absl::StatusOr<Scope> Credentials::Admit(absl::string_view shown,
                                         const std::vector<std::string>& names,
                                         Right needed) const {
  Scope scope;
  if (!token.empty()) {
    const std::optional<std::string> job = JobOf(shown);
    const bool read_only = IsReadOnly(shown);
    scope.user = NameIn(shown, kUserKind);
    std::string expected = scope.user ? ForUser(*scope.user).token : token;
    if (job) expected = (read_only ? ForReading(*job) : ForJob(*job)).token;
    if (!EqualInConstantTime(shown, expected)) {
      return absl::UnauthenticatedError(absl::StrCat(
          "the token is ", shown.empty() ? "missing" : "wrong",
          ". Give the coordinator's secret, or the job's token, with --token-file or in "
          "$SHARDKEEP_TOKEN. A job that was started without one is open only to the user who "
          "started it, on that host."));
    }
    if (read_only && needed != Right::kReadWeights) {
      return absl::UnauthenticatedError(
          "the token is read-only, and serves only to subscribe. Use the job's own token.");
    }
    if (job) scope.limits.push_back({*job});
  }
  if (!tls() || std::ranges::count(names, kAdminName) > 0) return scope;
  std::vector<std::string>& jobs = scope.limits.emplace_back();
  for (absl::string_view name : names) {
    if (absl::ConsumeSuffix(&name, kJobSuffix) ||
        (needed == Right::kReadWeights && absl::ConsumeSuffix(&name, kReaderSuffix))) {
      jobs.emplace_back(name);
    }
  }
  if (!jobs.empty()) return scope;
  return absl::UnauthenticatedError(absl::StrCat("the certificate must have the DNS name ",
                                                 NameOfJob("JOB"), " or ", kAdminName, "."));
}

absl::Status Credentials::CheckMayListen(const Address& address) const {
  if (!unset()) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const bool loopback, IsLoopback(address));
  if (loopback) return absl::OkStatus();
  return Refused("anyone who can reach ", address.host, " could read and change the jobs. Give ",
                 "every process --token-file (`shardkeep token` makes one) or the three --tls ",
                 "flags, or else --insecure.");
}

absl::Status Credentials::CheckFitsJob(absl::string_view job) const {
  if (const auto own = JobOf(token); own && *own != job) {
    return Invalid("the token is for job \"", *own, "\", and not \"", job, "\". Change --job.");
  }
  if (const auto user = NameIn(token, kUserKind); user && OwnerOf(job) != user) {
    return Invalid("the token is for the jobs of ", *user, ". Give --job a name that ends in @",
                   *user, ".");
  }
  const auto plain = [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-' || c == '.';
  };
  if (!tls() || std::ranges::all_of(job, plain)) return absl::OkStatus();
  return Invalid("under TLS a job's name is part of a DNS name. Give --job one of lower-case ",
                 "letters, digits, dots and hyphens.");
}

}  // namespace shardkeep
