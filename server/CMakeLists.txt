shardkeep_library(shardkeep_server
  SOURCES coordinator.cc events.cc job_state.cc job_state_joining.cc job_store.cc job_table.cc
          leases.cc metrics.cc negotiations.cc proposal.cc recovery.cc recovery_stop.cc
          rendezvous_store.cc roster.cc service.cc spec_cache.cc transport_choice.cc watchdog.cc
  PUBLIC shardkeep_common
  PRIVATE shardkeep_http shardkeep_rpc nlohmann_json::nlohmann_json SQLite::SQLite3)

shardkeep_program(shardkeep-coordinator SOURCES main.cc PRIVATE shardkeep_server grpc_reflection)
