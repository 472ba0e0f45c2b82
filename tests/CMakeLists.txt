find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_executable(shardkeep_tests
  client/gradient_scheduler_test.cc client/model_test.cc
  common/dtype_test.cc common/manifest_test.cc common/plan_test.cc
  server/job_state_test.cc server/job_store_test.cc
  worker/attendance_test.cc worker/committer_test.cc worker/communicator_test.cc
  worker/cpu_kernels_test.cc worker/timeline_test.cc
  support/main.cc)
target_link_libraries(shardkeep_tests PRIVATE shardkeep_client shardkeep_server shardkeep_worker
                      GTest::gtest PkgConfig::highway)
shardkeep_configure(shardkeep_tests)
# Unoptimised, the tests compile in half the time. They test the optimised libraries all the same.
target_compile_options(shardkeep_tests PRIVATE -O0 -Wno-sign-compare)
gtest_discover_tests(shardkeep_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                     WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} PROPERTIES TIMEOUT 120)
