#include "server/job_store.h"

#include <fcntl.h>
#include <sqlite3.h>

#include "common/base/file_descriptor.h"

namespace shardkeep {
namespace {

constexpr int kApplicationId = 0x53484B50;  // "SHKP"

}  // namespace

void JobStore::Closer::operator()(sqlite3* database) const { sqlite3_close(database); }

absl::StatusOr<JobStore> JobStore::Open(const std::string& path) {
  // SQLite would make the file readable by all.
  if (path != kInMemory &&
      !FileDescriptor(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)).valid()) {
    return Unavailable(SystemError("cannot open ", path).message(), ". Choose another --state.");
  }
  sqlite3* database = nullptr;
  const int result = sqlite3_open_v2(path.c_str(), &database, SQLITE_OPEN_READWRITE, nullptr);
  JobStore store(path, database);
  if (result != SQLITE_OK) return store.LastError();
  SK_RETURN_IF_ERROR(store.Prepare());
  return store;
}

absl::Status JobStore::Prepare() {
  SK_RETURN_IF_ERROR(Run("PRAGMA locking_mode = EXCLUSIVE").status());
  SK_RETURN_IF_ERROR(Run("BEGIN EXCLUSIVE").status());
  SK_ASSIGN_OR_RETURN(const auto tables, Run("SELECT name FROM sqlite_master"));
  if (tables.empty()) {
    for (const std::string& sql :
         {std::string("CREATE TABLE jobs (name BLOB PRIMARY KEY, record BLOB NOT NULL)"),
          absl::StrCat("PRAGMA application_id = ", kApplicationId),
          absl::StrCat("PRAGMA user_version = ", kFormatVersion)}) {
      SK_RETURN_IF_ERROR(Run(sql).status());
    }
  }
  SK_ASSIGN_OR_RETURN(const auto application, Run("PRAGMA application_id"));
  SK_ASSIGN_OR_RETURN(const auto version, Run("PRAGMA user_version"));
  if (application[0] != absl::StrCat(kApplicationId)) {
    return Refused(path_, " is not a Shardkeep database. Choose another --state.");
  }
  if (version[0] != absl::StrCat(kFormatVersion)) {
    return Refused(path_, " has format version ", version[0], ", and this release reads up to ",
                   kFormatVersion, ". Use the release that wrote it, or a later one.");
  }
  SK_RETURN_IF_ERROR(Run("COMMIT").status());
  SK_RETURN_IF_ERROR(Run("PRAGMA journal_mode = WAL").status());
  return Run("PRAGMA synchronous = FULL").status();
}

absl::StatusOr<std::vector<v1::Job>> JobStore::LoadAll() {
  SK_ASSIGN_OR_RETURN(const auto records, Run("SELECT record FROM jobs"));
  std::vector<v1::Job> jobs;
  for (const std::string& record : records) {
    if (!jobs.emplace_back().ParseFromString(record)) {
      return absl::DataLossError(absl::StrCat(
          path_, " holds a damaged job. Restore the file, or choose another --state."));
    }
  }
  return jobs;
}

absl::Status JobStore::Save(const v1::Job& job) {
  return Run("REPLACE INTO jobs VALUES (?, ?)", {job.name(), job.SerializeAsString()}).status();
}

absl::Status JobStore::Erase(const std::string& name) {
  return Run("DELETE FROM jobs WHERE name = ?", {name}).status();
}

absl::StatusOr<std::vector<std::string>> JobStore::Run(const std::string& sql,
                                                       const std::vector<std::string>& blobs) {
  sqlite3_stmt* prepared = nullptr;
  if (sqlite3_prepare_v2(database_.get(), sql.c_str(), -1, &prepared, nullptr) != SQLITE_OK) {
    return LastError();
  }
  const std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_finalize)> statement(prepared,
                                                                             sqlite3_finalize);
  for (int i = 0; i < std::ssize(blobs); ++i) {
    sqlite3_bind_blob64(prepared, i + 1, blobs[i].data(), blobs[i].size(), nullptr);
  }
  std::vector<std::string> rows;
  int result = SQLITE_ROW;
  while ((result = sqlite3_step(prepared)) == SQLITE_ROW) {
    const auto* column = static_cast<const char*>(sqlite3_column_blob(prepared, 0));
    rows.emplace_back(column, column + sqlite3_column_bytes(prepared, 0));
  }
  if (result != SQLITE_DONE) return LastError();
  return rows;
}

absl::Status JobStore::LastError() const {
  if (sqlite3_errcode(database_.get()) == SQLITE_BUSY) {
    return Refused(path_, " is in use by another coordinator. Stop it, or choose another --state.");
  }
  return absl::InternalError(absl::StrCat("the coordinator cannot use ", path_, ": ",
                                          sqlite3_errmsg(database_.get()),
                                          ". Check the file and its disk."));
}

}  // namespace shardkeep
