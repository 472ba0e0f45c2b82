shardkeep_library(shardkeep_checkpoint
  SOURCES directory.cc directory_lock.cc draft.cc export.cc files.cc folder.cc index.cc
          local_storage.cc object_storage.cc reader.cc retention.cc safetensors.cc store_client.cc
  PUBLIC shardkeep_common
  PRIVATE absl::cleanup nlohmann_json::nlohmann_json PkgConfig::xxhash)
