find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

function(shardkeep_test_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC shardkeep_client shardkeep_feed shardkeep_server
                        shardkeep_worker GTest::gtest PkgConfig::highway)
  shardkeep_configure(${name})
  # Unoptimised, the tests compile in half the time. They test the optimised libraries all the same.
  target_compile_options(${name} PRIVATE -O0 -Wno-sign-compare -ffp-contract=off)
endfunction()

# The imitation of CUDA and NCCL needs no test framework, so that PyTorch can run on it too.
add_library(fake_gpu STATIC
  support/fake_gpu/cuda.cc support/fake_gpu/kernels.cc support/fake_gpu/nccl.cc
  support/fake_gpu/world.cc)
target_link_libraries(fake_gpu PUBLIC shardkeep_collectives)
shardkeep_configure(fake_gpu)
target_compile_options(fake_gpu PRIVATE -O1 -ffp-contract=off)
set_target_properties(fake_gpu PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)  # They are for -O0.

shardkeep_test_objects(test_support support/platform.cc)
target_link_libraries(test_support PUBLIC fake_gpu)

shardkeep_test_objects(test_cases
  client/diagnosis_test.cc ../client/cli/diagnosis.cc
  client/fetch_scheduler_test.cc client/gather_test.cc client/gradient_scheduler_test.cc
  client/gpu_memory_test.cc client/gpu_order_test.cc client/gpu_step_test.cc
  client/feed_test.cc client/whole_tensor_test.cc
  client/keeping_test.cc client/mesh_test.cc client/mode_test.cc client/model_test.cc
  client/precision_test.cc client/random_run_test.cc client/trainer_machine_test.cc
  common/credentials_test.cc common/division_test.cc common/dtype_test.cc common/files_test.cc
  common/layout_test.cc common/manifest_test.cc common/mapping_test.cc common/patch_test.cc
  common/plan_test.cc common/resources_test.cc common/tracked_state_test.cc
  common/transfer_plan_test.cc common/worker_directory_test.cc
  server/coordinator_test.cc server/job_state_test.cc server/job_store_test.cc
  worker/exit_barrier_test.cc worker/committer_test.cc worker/communicator_test.cc
  worker/cpu_kernels_test.cc worker/device_test.cc worker/gather_schedule_test.cc
  worker/gloo_link_test.cc worker/half_reduction_test.cc support/fake_gpu/world_test.cc
  worker/timeline_test.cc)

shardkeep_test_objects(test_simulation
  simulation/faults.cc simulation/process.cc simulation/simulation_test.cc simulation/trainer.cc
  simulation/world.cc)
target_compile_options(test_simulation PRIVATE $<$<CONFIG:Release>:-O1>)
shardkeep_test_objects(test_main support/main.cc)
target_link_libraries(test_main PUBLIC fake_gpu)
set(test_timeout 120)
if(SHARDKEEP_SANITIZERS)
  set(test_timeout 300)  # They run the imitated GPU's kernels several times as slowly.
endif()
if(SHARDKEEP_SANITIZERS STREQUAL thread)
  target_sources(test_main PRIVATE support/tsan.cc)
endif()

shardkeep_test_objects(fuzz_targets
  fuzz/checkpoint.cc fuzz/coordinator.cc fuzz/source.cc fuzz/worker.cc)
target_link_libraries(fuzz_targets PUBLIC shardkeep_checkpoint shardkeep_rpc)
shardkeep_test_objects(fuzz_main fuzz/main.cc)
if(SHARDKEEP_SANITIZERS MATCHES fuzzer)
  add_executable(shardkeep_fuzz)
  target_link_libraries(shardkeep_fuzz PRIVATE fuzz_main fuzz_targets test_support)
  target_link_options(shardkeep_fuzz PRIVATE -fsanitize=fuzzer)
endif()

add_executable(shardkeep_tests fuzz/targets_test.cc)
shardkeep_configure(shardkeep_tests)
set_target_properties(shardkeep_tests PROPERTIES ENABLE_EXPORTS ON)  # For support/tsan.cc.
target_link_libraries(shardkeep_tests PRIVATE
  fuzz_targets test_cases test_main test_simulation test_support)
find_path(NCCL_HEADER nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR})
if(SHARDKEEP_HAS_CUDA AND NCCL_HEADER AND NCCL_LIBRARY)
  target_compile_definitions(shardkeep_tests PRIVATE NCCL_LIBRARY="${NCCL_LIBRARY}")
  target_sources(shardkeep_tests PRIVATE worker/nccl_api_test.cc)
  target_include_directories(shardkeep_tests SYSTEM PRIVATE ${NCCL_HEADER} ${CUDAToolkit_INCLUDE_DIRS})
endif()
gtest_discover_tests(shardkeep_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                     WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} PROPERTIES TIMEOUT ${test_timeout})

add_executable(gpu_probes gpu/probes.cc)
target_link_libraries(gpu_probes PRIVATE test_support)
shardkeep_configure(gpu_probes)
add_executable(mps_client gpu/mps_client.cc ../client/cli/mps.cc)
target_link_libraries(mps_client PRIVATE test_support)
shardkeep_configure(mps_client)

if(NOT SHARDKEEP_SANITIZERS)
  include(Mutants.cmake)
endif()
if(SKBUILD)
  add_subdirectory(rig)
endif()
