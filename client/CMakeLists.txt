shardkeep_library(shardkeep_client
  SOURCES internal/bucket_fill.cc internal/connection.cc internal/daemon_channel.cc
          internal/fetch_scheduler.cc internal/gradient_scheduler.cc internal/model.cc
          internal/model_channel.cc internal/model_commits.cc internal/reshard_channel.cc
          internal/resharder.cc internal/session.cc internal/shard_access.cc
          internal/contributions.cc internal/model_gradients.cc internal/model_routes.cc
          internal/trainer_arena.cc internal/trainer_machine.cc
  PUBLIC shardkeep_common
  PRIVATE shardkeep_device shardkeep_rpc)
add_library(shardkeep::client ALIAS shardkeep_client)

shardkeep_library(shardkeep_feed
  SOURCES feed/assembly.cc feed/feed.cc feed/model_finder.cc feed/owners.cc
  PUBLIC shardkeep_common
  PRIVATE shardkeep_program shardkeep_rpc)
add_library(shardkeep::feed ALIAS shardkeep_feed)

shardkeep_library(shardkeep_embedded
  SOURCES embedded/embedded.cc
  PUBLIC shardkeep_client
  PRIVATE shardkeep_program shardkeep_rpc shardkeep_server shardkeep_worker)
add_library(shardkeep::embedded ALIAS shardkeep_embedded)

shardkeep_program(shardkeep
  SOURCES cli/checkpoint.cc cli/child.cc cli/diagnosis.cc cli/drain.cc cli/launching.cc
          cli/launcher.cc cli/local_member.cc cli/main.cc cli/mps.cc cli/run_options.cc cli/say.cc
          cli/spares.cc cli/status.cc cli/stopping.cc cli/supervisor.cc cli/target.cc cli/token.cc
          cli/top.cc cli/trace.cc
  PRIVATE shardkeep_checkpoint shardkeep_device shardkeep_feed shardkeep_rpc
          nlohmann_json::nlohmann_json)

if(SKBUILD)
  add_subdirectory(python)
endif()
