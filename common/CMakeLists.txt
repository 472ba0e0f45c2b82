shardkeep_library(shardkeep_common
  SOURCES address.cc box.cc catalog.cc credentials.cc digest.cc division.cc ids.cc layout.cc
          limits.cc local_socket.cc logging.cc manifest.cc mapping.cc mesh.cc footprint.cc plan.cc
          temporary_directory.cc tracked_state.cc transfer_plan.cc wire.cc worker_directory.cc
  PUBLIC shardkeep_messages absl::status absl::statusor absl::strings absl::str_format
         absl::synchronization absl::time
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::xxhash spdlog::spdlog)

shardkeep_library(shardkeep_checkpoint
  SOURCES checkpoint/directory.cc checkpoint/export.cc checkpoint/files.cc checkpoint/index.cc
          checkpoint/reader.cc checkpoint/safetensors.cc
  PUBLIC shardkeep_common
  PRIVATE absl::cleanup nlohmann_json::nlohmann_json PkgConfig::xxhash)

shardkeep_library(shardkeep_rpc
  SOURCES coordinator_client.cc peer_client.cc rpc.cc
  PUBLIC shardkeep_common shardkeep_stubs)

shardkeep_library(shardkeep_program
  SOURCES credential_flags.cc daemon.cc flags.cc
  PUBLIC shardkeep_common
  PRIVATE CLI11::CLI11 OpenSSL::Crypto)

shardkeep_library(shardkeep_http
  SOURCES http_server.cc
  PUBLIC shardkeep_common prometheus-cpp::core
  PRIVATE civetweb::civetweb-cpp civetweb::civetweb)
