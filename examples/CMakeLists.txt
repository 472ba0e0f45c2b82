# This folder is also a project of its own, against an installed Shardkeep.
cmake_minimum_required(VERSION 3.22)
if(NOT TARGET shardkeep::client)
  project(linear_regression LANGUAGES CXX)
  find_package(shardkeep REQUIRED)
endif()

add_executable(linear_regression linear_regression.cc)
target_link_libraries(linear_regression PRIVATE shardkeep::client)
if(COMMAND shardkeep_configure)
  shardkeep_configure(linear_regression)
endif()
