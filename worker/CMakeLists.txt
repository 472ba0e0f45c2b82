shardkeep_library(shardkeep_device
  SOURCES device/cpu_device.cc device/cpu_kernels.cc device/cpu_stream.cc device/device.cc
          optimizers/options.cc optimizers/rule.cc
  PUBLIC shardkeep_common
  PRIVATE PkgConfig::highway)
# A fused multiply-add rounds differently, and only some of the instruction sets have one.
set_source_files_properties(device/cpu_kernels.cc PROPERTIES COMPILE_OPTIONS
  "-ffp-contract=off;-fno-trapping-math;$<$<CONFIG:Release>:-O3>")

shardkeep_library(shardkeep_collectives
  SOURCES collectives/gloo_link.cc collectives/host_communicator.cc collectives/shm_link.cc
          collectives/topology.cc
  PUBLIC shardkeep_device
  PRIVATE gloo)

shardkeep_library(shardkeep_worker
  SOURCES claims.cc committer.cc gatherer.cc generation.cc hosted_model.cc interval_set.cc
          membership.cc metrics_server.cc model_table.cc negotiation.cc reducer.cc registration.cc
          services.cc shard_store.cc stage.cc step_driver.cc timeline.cc trainer_session.cc
          updater.cc vote_tree.cc worker.cc
  PUBLIC shardkeep_collectives
  PRIVATE shardkeep_rpc absl::cleanup prometheus-cpp::pull)

shardkeep_program(shardkeep-worker SOURCES main.cc PRIVATE shardkeep_worker grpc_reflection)
