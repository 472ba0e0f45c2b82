#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/v1/job.pb.h"

struct sqlite3;

namespace shardkeep {

// The coordinator's database; docs/architecture.md gives the format. Not thread-safe.
class JobStore {
 public:
  static constexpr int kFormatVersion = 1;
  // With this path nothing is written to disk.
  static constexpr const char* kInMemory = ":memory:";

  // Creates the file if need be, and locks it against other coordinators. Refuses, and leaves
  // alone, a file of another program or of a later release.
  static absl::StatusOr<JobStore> Open(const std::string& path);

  absl::StatusOr<std::vector<v1::Job>> LoadAll();
  // Both are durable when they return.
  absl::Status Save(const v1::Job& job);
  absl::Status Erase(const std::string& name);

 private:
  struct Closer {
    void operator()(sqlite3* database) const;
  };

  JobStore(std::string path, sqlite3* database) : path_(std::move(path)), database_(database) {}

  absl::Status Prepare();
  // Runs one statement, and returns the first column of each row.
  absl::StatusOr<std::vector<std::string>> Run(const std::string& sql,
                                               const std::vector<std::string>& blobs = {});
  absl::Status LastError() const;

  std::string path_;
  std::unique_ptr<sqlite3, Closer> database_;
};

}  // namespace shardkeep
