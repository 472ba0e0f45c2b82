#pragma once

namespace shardkeep {

// The release. CMakeLists.txt and pyproject.toml read it from here.
inline constexpr const char* kVersion = "0.1.0";

// Raise this whenever processes of this release can no longer work with those of the last one.
inline constexpr int kProtocol = 1;

}  // namespace shardkeep
