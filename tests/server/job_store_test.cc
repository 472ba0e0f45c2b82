#include "server/job_store.h"

#include <fstream>
#include <sstream>

#include "common/base/temporary_directory.h"
#include "server/job_state.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

std::string Contents(const std::string& path) {
  std::stringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

// A copy, since opening a database writes beside it.
std::string CopyOfFixture(const TemporaryDirectory& scratch) {
  std::string path = scratch.path() / "state.db";
  std::ofstream(path, std::ios::binary) << Contents("fixtures/coordinator-v1.db");
  return path;
}

TEST(JobStore, KeepsTheLatestRecordOfEachJobInAPrivateFile) {
  const TemporaryDirectory scratch = Must(TemporaryDirectory::Make());
  const std::string path = scratch.path() / "state.db";
  const v1::Job kept = Must(JobState::NewRecord("it's \"kept\"", 3));
  {
    JobStore store = Must(JobStore::Open(path));
    ASSERT_OK(store.Save(Must(JobState::NewRecord(kept.name(), 1))));
    ASSERT_OK(store.Save(kept));
    ASSERT_OK(store.Save(Must(JobState::NewRecord("erased", 1))));
    ASSERT_OK(store.Erase("erased"));
    EXPECT_ERROR(JobStore::Open(path), "in use by another coordinator");
  }
  const std::vector<v1::Job> jobs = Must(Must(JobStore::Open(path)).LoadAll());
  ASSERT_EQ(jobs.size(), 1);
  EXPECT_EQ(jobs[0].DebugString(), kept.DebugString());
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST(JobStore, OpensFormatVersion1Whole) {
  const TemporaryDirectory scratch = Must(TemporaryDirectory::Make());
  const std::vector<v1::Job> jobs = Must(Must(JobStore::Open(CopyOfFixture(scratch))).LoadAll());
  ASSERT_EQ(jobs.size(), 1);
  EXPECT_EQ(jobs[0].DebugString(), Contents("fixtures/coordinator-v1.txt"));
}

TEST(JobStore, LeavesAloneWhatItCannotRead) {
  // Offsets in SQLite's header: of its signature, the user version and the application id.
  const std::vector<std::pair<int, std::string>> cases = {
      {0, "not a database"}, {63, "has format version 99"}, {71, "not a Shardkeep database"}};
  for (const auto& [offset, text] : cases) {
    const TemporaryDirectory scratch = Must(TemporaryDirectory::Make());
    const std::string path = CopyOfFixture(scratch);
    std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(offset).put(99);
    const std::string before = Contents(path);
    EXPECT_ERROR(JobStore::Open(path), text);
    EXPECT_TRUE(Contents(path) == before);
  }
}

}  // namespace
}  // namespace shardkeep
