shardkeep_library(shardkeep_checkpoint
  SOURCES directory.cc export.cc files.cc index.cc reader.cc safetensors.cc
  PUBLIC shardkeep_common
  PRIVATE absl::cleanup nlohmann_json::nlohmann_json PkgConfig::xxhash)
