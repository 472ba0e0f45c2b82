# Builds the Python extension for this machine's Python. All else in the bundle is built already.
cmake_minimum_required(VERSION 3.18)
project(shardkeep_bundle CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_BUILD_TYPE Release)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED PATHS native/nanobind/cmake NO_DEFAULT_PATH)
file(GLOB archives native/lib/*.a)
file(GLOB libraries lib/*.so*)
file(GLOB sources native/include/client/python/*.cc)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native PRIVATE native/include)
target_link_libraries(_native PRIVATE -Wl,--start-group ${archives} -Wl,--end-group
                      -Wl,--as-needed ${libraries} pthread rt ${CMAKE_DL_LIBS})
# The older kind of search path also serves the libraries' own libraries.
target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL -Wl,--disable-new-dtags)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/shardkeep)
