shardkeep_library(shardkeep_server
  SOURCES coordinator.cc job_state.cc job_store.cc negotiations.cc recovery.cc service.cc
  PUBLIC shardkeep_common
  PRIVATE shardkeep_rpc SQLite::SQLite3)

shardkeep_program(shardkeep-coordinator SOURCES main.cc PRIVATE shardkeep_server grpc_reflection)
