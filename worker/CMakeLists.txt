shardkeep_library(shardkeep_device
  SOURCES device/cpu_device.cc device/cpu_kernels.cc device/cpu_stream.cc device/device.cc
          device/cuda/cuda_device.cc device/cuda/cuda_stream.cc device/host_bridge.cc
          optimizers/options.cc optimizers/rule.cc
  PUBLIC shardkeep_common
  PRIVATE PkgConfig::highway)
# A fused multiply-add rounds differently, and only some of the instruction sets have one.
set_source_files_properties(device/cpu_kernels.cc PROPERTIES COMPILE_OPTIONS
  "-ffp-contract=off;-fno-trapping-math;$<$<CONFIG:Release>:-O3>")

if(SHARDKEEP_HAS_CUDA)
  add_library(shardkeep_kernels STATIC device/cuda/launch.cu)
  target_include_directories(shardkeep_kernels PRIVATE ${PROJECT_SOURCE_DIR})
  # Without fused multiply-adds, as on the CPU. A kernel that spills registers fails the build.
  target_compile_options(shardkeep_kernels PRIVATE --expt-relaxed-constexpr --fmad=false
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  target_link_libraries(shardkeep_kernels PUBLIC CUDA::cudart_static)
  shardkeep_export(shardkeep_kernels)
  target_sources(shardkeep_device PRIVATE device/cuda/real_api.cc)
  target_link_libraries(shardkeep_device PRIVATE shardkeep_kernels)
else()
  target_sources(shardkeep_device PRIVATE device/cuda/no_toolkit.cc)
endif()
# OpenGpu is compiled apart from its caller, so that a test can link another in its place.
set_source_files_properties(device/cuda/no_toolkit.cc device/cuda/real_api.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

shardkeep_library(shardkeep_collectives
  SOURCES collectives/gloo_link.cc collectives/half_reduction.cc
          collectives/host_communicator.cc collectives/shm_link.cc
          collectives/nccl/clique.cc collectives/nccl/nccl_communicator.cc
          collectives/nccl/real_api.cc collectives/neighbours.cc collectives/topology.cc
  PUBLIC shardkeep_device
  PRIVATE absl::cleanup gloo ${CMAKE_DL_LIBS})

shardkeep_library(shardkeep_worker
  SOURCES attachment.cc barrier_tree.cc gpu_sequencer.cc host_updater.cc sequencer.cc state_mover.cc
          checkpoint/loader.cc checkpoint/saver.cc checkpoint/snapshot.cc
          checkpoint/writer.cc claims.cc collector.cc commit.cc committer.cc conduit.cc
          counterparts.cc custody.cc embedded_line.cc
          fence_wait.cc fetcher.cc flags.cc gatherer.cc generation.cc hosted_model.cc
          interval_set.cc layout_source.cc membership.cc metrics.cc model_table.cc negotiation.cc
          peer_group.cc peer_reader.cc peer_service.cc plenary.cc
          pools.cc reducer.cc registration.cc rejoin.cc
          replicator.cc shard.cc shard_edits.cc shard_gate.cc shard_store.cc stage.cc start.cc
          state_runs.cc step_context.cc step_driver.cc timeline.cc trainer_line.cc
          trainer_service.cc trainer_session.cc updater.cc vote_tree.cc worker.cc
  PUBLIC shardkeep_collectives
  PRIVATE shardkeep_checkpoint shardkeep_http shardkeep_program shardkeep_rpc absl::cleanup)

shardkeep_program(shardkeep-worker SOURCES main.cc PRIVATE shardkeep_worker grpc_reflection)
