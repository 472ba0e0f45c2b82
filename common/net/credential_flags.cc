#include "common/net/credential_flags.h"

#include <openssl/pem.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {
namespace {

constexpr size_t kShortestToken = 16;
constexpr size_t kLongestToken = 1024;
constexpr size_t kLongestFile = 1 << 20;

absl::StatusOr<std::string> ReadFile(absl::string_view flag, const std::string& path) {
  std::string text(kLongestFile, '\0');
  std::ifstream file(path);
  if (!file.is_open() || file.read(text.data(), kLongestFile).bad()) {
    return Invalid(SystemError("cannot read ", path).message(), ". Check ", flag, ".");
  }
  text.resize(file.gcount());
  absl::string_view rest = text;
  absl::ConsumePrefix(&rest, "\xEF\xBB\xBF");  // Some editors write a byte order mark.
  return std::string(rest);
}

template <typename Object>
auto FromPem(const std::string& text, Object* (*read)(BIO*, Object**, pem_password_cb*, void*),
             void (*release)(Object*)) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> source(
      BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
  const auto no_password = [](char*, int, int, void*) { return 0; };
  return std::unique_ptr<Object, void (*)(Object*)>(
      read(source.get(), nullptr, no_password, nullptr), release);
}

// Checks the certificates and the key, since gRPC would only say that it cannot connect.
absl::Status CheckPem(const Credentials& credentials) {
  SK_ASSIGN_OR_RETURN(const auto authority_text, ReadFile("--tls-ca", credentials.authority));
  SK_ASSIGN_OR_RETURN(const auto own_text, ReadFile("--tls-cert", credentials.certificate));
  SK_ASSIGN_OR_RETURN(const auto key_text, ReadFile("--tls-key", credentials.key));
  const auto certificate = FromPem(own_text, PEM_read_bio_X509, X509_free);
  const auto key = FromPem(key_text, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!certificate || !FromPem(authority_text, PEM_read_bio_X509, X509_free)) {
    return Invalid(certificate ? "--tls-ca" : "--tls-cert", " must be a certificate in PEM.");
  }
  if (!key || X509_check_private_key(certificate.get(), key.get()) != 1) {
    return Invalid("--tls-key must be the key of --tls-cert, in PEM and without a password.");
  }
  if (X509_cmp_current_time(X509_get0_notAfter(certificate.get())) >= 0) return absl::OkStatus();
  return Invalid("--tls-cert has expired. Renew it.");
}

// A script may change its directory, and the file is read again later.
std::string Absolute(const std::string& path) {
  return path.empty() ? path : std::filesystem::absolute(path).string();
}

}  // namespace

void CredentialFlags::AddTo(Flags& flags, bool listens) {
  flags.Add(
      {"--token-file", "A file with the coordinator's secret, or with a user's or a job's token",
       "SHARDKEEP_TOKEN_FILE"},
      token_file_);
  flags.Add({"--token", "The same as text. Use the variable: other users can see a flag",
             "SHARDKEEP_TOKEN"},
            token_);
  flags.Add({"--tls-ca", "For mutual TLS: the authority's certificate", "SHARDKEEP_TLS_CA"},
            authority_file_);
  flags.Add({"--tls-cert", "This process's certificate", "SHARDKEEP_TLS_CERT"}, certificate_file_);
  flags.Add({"--tls-key", "Its private key", "SHARDKEEP_TLS_KEY"}, key_file_);
  if (!listens) return;
  flags.AddSwitch(
      {"--insecure", "Listen beyond loopback with neither a token nor TLS", "SHARDKEEP_INSECURE"},
      insecure_);
}

absl::StatusOr<Credentials> CredentialFlags::Load() const {
  Credentials credentials{.token = token_, .insecure = insecure_};
  if (!token_file_.empty()) {
    SK_ASSIGN_OR_RETURN(credentials.token, ReadFile("--token-file", token_file_));
  }
  std::string& token = credentials.token;
  absl::StripAsciiWhitespace(&token);
  if ((!token_.empty() || !token_file_.empty()) &&
      (token.size() < kShortestToken || token.size() > kLongestToken ||
       !std::ranges::all_of(token, absl::ascii_isgraph))) {
    return Invalid("a token must be one word of ", kShortestToken, " to ", kLongestToken,
                   " ASCII characters. `shardkeep token` makes one.");
  }
  if (authority_file_.empty() && certificate_file_.empty() && key_file_.empty()) return credentials;
  if (authority_file_.empty() || certificate_file_.empty() || key_file_.empty()) {
    return Invalid("mutual TLS takes all of --tls-ca, --tls-cert and --tls-key.");
  }
  credentials.authority = Absolute(authority_file_);
  credentials.certificate = Absolute(certificate_file_);
  credentials.key = Absolute(key_file_);
  SK_RETURN_IF_ERROR(CheckPem(credentials));
  return credentials;
}

std::map<std::string, std::string> CredentialFlags::Variables(const std::string& token) const {
  return {{"SHARDKEEP_TOKEN", token},
          {"SHARDKEEP_TOKEN_FILE", ""},
          {"SHARDKEEP_TLS_CA", Absolute(authority_file_)},
          {"SHARDKEEP_TLS_CERT", Absolute(certificate_file_)},
          {"SHARDKEEP_TLS_KEY", Absolute(key_file_)},
          {"SHARDKEEP_INSECURE", insecure_ ? "1" : ""}};
}

}  // namespace shardkeep
