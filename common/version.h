#pragma once

namespace shardkeep {

// The release. CMakeLists.txt and pyproject.toml read it from here.
inline constexpr const char* kVersion = "0.1.0";

}  // namespace shardkeep
