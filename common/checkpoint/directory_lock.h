#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"

namespace shardkeep {

// Keeps other jobs from saving into a directory. Any number of one job's workers may hold it.
//
// Many shared file systems have no flock, so this is a lease: a file that its holder touches every
// two seconds. On the holder's host, it lasts exactly as long as the process, even a suspended one.
// Seen from elsewhere, it ends six seconds after the last touch.
class DirectoryLock {
 public:
  // Two holders belong to one job if either number is the same.
  struct Owner {
    uint64_t job = 0;         // A digest that no other live job has.
    uint64_t run = 0;         // Lineage.run.
    std::string description;  // What another job is told.
  };

  // Makes the directory if need be. Fails with ALREADY_EXISTS if another job holds the lock.
  static absl::StatusOr<std::unique_ptr<DirectoryLock>> Acquire(
      const std::filesystem::path& directory, const Owner& owner);
  // Like Acquire, but it adds a holder whoever else there is.
  static absl::StatusOr<std::unique_ptr<DirectoryLock>> Join(const std::filesystem::path& directory,
                                                             const Owner& owner);

  // Use one of the functions above, which make the file.
  DirectoryLock(std::filesystem::path file, Owner owner);
  ~DirectoryLock();

  std::filesystem::path directory() const { return file_.parent_path(); }
  uint64_t run() const { return owner_.run; }
  // It is false once the file has been removed, as by a job that found this one silent.
  bool held() const;

  // Removes the leases that have ended, and returns the runs of the others.
  absl::StatusOr<std::set<uint64_t>> LiveRuns() const;

 private:
  absl::Status AwaitOtherJobs() const;
  void Renew();

  const std::filesystem::path file_;
  const Owner owner_;
  absl::Notification released_;
  std::thread renewer_;
};

}  // namespace shardkeep
