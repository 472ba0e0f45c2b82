shardkeep_library(shardkeep_common
  SOURCES base/digest.cc base/ids.cc base/limits.cc base/logging.cc base/mapping.cc
          base/paths.cc base/resources.cc base/temporary_directory.cc
          net/address.cc net/credentials.cc net/handshake.cc net/listener.cc net/local_secret.cc
          net/local_socket.cc
          sharding/box.cc sharding/catalog.cc sharding/division.cc sharding/footprint.cc
          sharding/layout.cc sharding/manifest.cc sharding/mesh.cc sharding/plan.cc
          sharding/tracked_state.cc sharding/transfer_plan.cc sharding/wire.cc
          sharding/patch.cc sharding/route.cc sharding/worker_directory.cc
  PUBLIC shardkeep_messages absl::status absl::statusor absl::strings absl::str_format
         absl::synchronization absl::time
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::xxhash spdlog::spdlog)

add_subdirectory(checkpoint)

shardkeep_library(shardkeep_rpc
  SOURCES net/coordinator_channel.cc net/coordinator_client.cc net/peer_client.cc net/rpc.cc
          net/rpc_listener.cc
  PUBLIC shardkeep_common shardkeep_stubs)

shardkeep_library(shardkeep_program
  SOURCES base/daemon.cc base/flags.cc net/credential_flags.cc
  PUBLIC shardkeep_common
  PRIVATE CLI11::CLI11 OpenSSL::Crypto)

shardkeep_library(shardkeep_http
  SOURCES net/http_server.cc
  PUBLIC shardkeep_common prometheus-cpp::core)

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
