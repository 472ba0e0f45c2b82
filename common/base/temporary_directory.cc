#include "common/base/temporary_directory.h"

#include <cstdlib>

#include "common/base/file_descriptor.h"

namespace shardkeep {

absl::StatusOr<TemporaryDirectory> TemporaryDirectory::Make() {
  // The path of a Unix socket is limited to 107 bytes.
  constexpr size_t kLongestBase = 64;
  std::error_code error;
  const std::filesystem::path base = std::filesystem::temp_directory_path(error);
  const bool usable = !error && base.is_absolute() && base.string().size() <= kLongestBase;
  std::string pattern = (usable ? base : "/tmp") / "shardkeep-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) return SystemError("cannot make ", pattern);
  return TemporaryDirectory(pattern);
}

void TemporaryDirectory::Remove() const {
  std::error_code ignored;
  if (!path_.empty()) std::filesystem::remove_all(path_, ignored);
}

}  // namespace shardkeep
