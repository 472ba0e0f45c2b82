shardkeep_library(shardkeep_client
  SOURCES bucket_fill.cc connection.cc gradient_scheduler.cc model.cc model_channel.cc session.cc
  PUBLIC shardkeep_common
  PRIVATE shardkeep_rpc)
add_library(shardkeep::client ALIAS shardkeep_client)
set_source_files_properties(bucket_fill.cc PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3>")

shardkeep_program(shardkeep
  SOURCES cli/child.cc cli/keeper.cc cli/launcher.cc cli/main.cc cli/run_options.cc cli/status.cc
  PRIVATE shardkeep_rpc nlohmann_json::nlohmann_json)

if(SKBUILD)
  add_subdirectory(python)
endif()
