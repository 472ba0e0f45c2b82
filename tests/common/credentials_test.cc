#include "common/net/credentials.h"

#include "tests/support/expect.h"

namespace shardkeep {
namespace {

Credentials WithSecret() { return {.token = "a secret of some length"}; }

TEST(CredentialsTest, AJobsTokenOpensThatJobAlone) {
  const std::string token = WithSecret().ForJob("a.b \"c\"").token;
  const Scope scope = Must(WithSecret().Admit(token, {}));
  EXPECT_TRUE(scope.Covers("a.b \"c\""));
  EXPECT_FALSE(scope.Covers("a"));
  EXPECT_TRUE(Must(WithSecret().Admit(WithSecret().token, {})).Covers("any"));
}

TEST(CredentialsTest, NoOtherTokenIsMadeFromAJobsToken) {
  const Credentials of_job = WithSecret().ForJob("a");
  EXPECT_FALSE(Must(WithSecret().Admit(of_job.ForJob("b").token, {})).Covers("b"));
  EXPECT_ERROR(of_job.CheckFitsJob("b"), "is for job \"a\"");
  EXPECT_ERROR(of_job.Admit(WithSecret().ForJob("b").token, {}), "wrong");
}

TEST(CredentialsTest, EveryChangeOrCutOfATokenIsRefused) {
  for (const std::string& token : {WithSecret().token, WithSecret().ForJob("job").token}) {
    for (size_t at = 0; at < token.size(); ++at) {
      std::string changed = token;
      changed[at] ^= 1;
      EXPECT_ERROR(WithSecret().Admit(changed, {}), "the token is");
      EXPECT_ERROR(WithSecret().Admit(token.substr(0, at), {}), "the token is");
    }
  }
}

TEST(CredentialsTest, ATokenAndACertificateGiveWhatBothGive) {
  Credentials both = WithSecret();
  both.certificate = "set";
  const std::vector<std::string> names = {"a.job.shardkeep", "b.job.shardkeep", "c"};
  const Scope scope = Must(both.Admit(both.ForJob("b").token, names));
  EXPECT_TRUE(scope.Covers("b"));
  EXPECT_FALSE(scope.Covers("a"));
  EXPECT_FALSE(Must(both.Admit(both.token, names)).Covers("c"));
  EXPECT_TRUE(Must(both.Admit(both.token, {"admin.shardkeep"})).Covers("c"));
  EXPECT_ERROR(both.Admit(both.token, {"coordinator.shardkeep"}), "must have the DNS name");
}

TEST(CredentialsTest, OnlyLoopbackIsOpenWithoutThem) {
  for (const char* host : {"0.0.0.0", "::", "192.0.2.1"}) {
    EXPECT_ERROR(Credentials().CheckMayListen({host, 1}), "--insecure");
    EXPECT_OK(Credentials{.insecure = true}.CheckMayListen({host, 1}));
    EXPECT_OK(WithSecret().CheckMayListen({host, 1}));
  }
  for (const char* host : {"127.0.0.1", "127.1.2.3", "::1", "localhost"}) {
    EXPECT_OK(Credentials().CheckMayListen({host, 1}));
  }
}

TEST(CredentialsTest, AReadOnlyTokenOrCertificateOnlyReadsItsJob) {
  const Credentials reader = WithSecret().ForReading("a");
  EXPECT_EQ(reader.ForJob("a").token, reader.token);
  for (const Credentials& server : {WithSecret(), WithSecret().ForJob("a")}) {
    EXPECT_ERROR(server.Admit(reader.token, {}), "read-only");
    const Scope scope = Must(server.Admit(reader.token, {}, Right::kReadWeights));
    EXPECT_TRUE(scope.Covers("a"));
    EXPECT_FALSE(scope.Covers("b"));
    EXPECT_ERROR(server.Admit("job" + reader.token.substr(reader.token.find('.')), {}), "wrong");
  }
  const Credentials tls{.certificate = "any"};
  EXPECT_TRUE(Must(tls.Admit("", {"a.reader.shardkeep"}, Right::kReadWeights)).Covers("a"));
  EXPECT_ERROR(tls.Admit("", {"a.reader.shardkeep"}), "must have the DNS name");
}

TEST(CredentialsTest, AUsersTokenOpensThatUsersJobsAlone) {
  const Credentials ann = WithSecret().ForUser("ann");
  EXPECT_EQ(ann.ForJob("7@ann").token, WithSecret().ForJob("7@ann").token);
  EXPECT_EQ(ann.ForReading("7@ann").token, WithSecret().ForReading("7@ann").token);
  EXPECT_TRUE(Must(WithSecret().Admit(ann.token, {})).Covers("7@ann"));
  EXPECT_EQ(ann.ForUser("bo").token, ann.token);
  for (const char* other : {"ann", "7@bo", "7@ann@bo", "7@bo@ann", "7@anna", "7@joann"}) {
    EXPECT_FALSE(Must(WithSecret().Admit(ann.ForJob(other).token, {})).Covers(other));
    EXPECT_ERROR(WithSecret().Admit(ann.ForReading(other).token, {}), "wrong");
    EXPECT_ERROR(WithSecret().ForJob(other).Admit(ann.token, {}), "wrong");
    EXPECT_ERROR(ann.CheckFitsJob(other), "ends in @ann");
  }
  // One of the user's jobs does not have the user's token.
  const std::string signature = ann.token.substr(ann.token.size() - kSignatureBytes);
  EXPECT_FALSE(WithSecret().ForJob("@ann").token.ends_with(signature));
}

}  // namespace
}  // namespace shardkeep
