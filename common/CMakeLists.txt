shardkeep_library(shardkeep_common
  SOURCES address.cc digest.cc ids.cc limits.cc local_socket.cc logging.cc manifest.cc mapping.cc
          plan.cc temporary_directory.cc wire.cc
  PUBLIC shardkeep_messages absl::status absl::statusor absl::strings absl::str_format
         absl::synchronization absl::time
  PRIVATE PkgConfig::xxhash spdlog::spdlog)

shardkeep_library(shardkeep_rpc
  SOURCES coordinator_client.cc rpc.cc
  PUBLIC shardkeep_common shardkeep_stubs)

shardkeep_library(shardkeep_program
  SOURCES daemon.cc flags.cc
  PUBLIC shardkeep_common
  PRIVATE CLI11::CLI11)
