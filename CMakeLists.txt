cmake_minimum_required(VERSION 3.22)

file(STRINGS common/version.h version_line REGEX "kVersion")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(shardkeep VERSION ${version} LANGUAGES C CXX)

option(SHARDKEEP_TESTS "Build the C++ tests and examples" ON)
option(SHARDKEEP_WERROR "Treat warnings as errors" OFF)
set(SHARDKEEP_SANITIZERS "" CACHE STRING "A list for -fsanitize=, such as address,undefined")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(server)
add_subdirectory(worker)
add_subdirectory(client)
if(SHARDKEEP_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
