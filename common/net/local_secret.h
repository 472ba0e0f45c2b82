// The secret of a coordinator that was started without a credential. The user who started it finds
// the secret by the coordinator's address, in a private file on the same host.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "common/net/credentials.h"

namespace shardkeep {

// The file counts only while its maker holds a lock on it. One that a kill has left behind is
// therefore never shown to whoever has the port next, and the next maker removes it.
class LocalSecret {
 public:
  // Puts a new secret into `credentials` if they are unset.
  static LocalSecret MakeUnlessSet(Credentials& credentials);
  // If `credentials` hold none, puts in the secret that is published for `coordinator`, if any.
  static void Complete(Credentials& credentials, const Address& coordinator);

  bool made() const { return !secret_.empty(); }
  // Publishes a secret that was made here, until this object is destroyed.
  absl::Status Publish(const Address& coordinator);

 private:
  // Removes the file when it is destroyed, and its directory if that is empty then.
  struct File {
    ~File();

    std::filesystem::path directory_path;
    FileDescriptor directory;
    std::string name;
    FileDescriptor locked;
  };

  absl::Status WriteInto(const std::filesystem::path& directory, const std::string& key);

  std::string secret_;
  std::unique_ptr<File> file_;
};

}  // namespace shardkeep
