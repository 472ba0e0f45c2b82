# Compiles a target's sources in batches of up to 18, which parse their common headers only once.
function(shardkeep_batch target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SHARDKEEP_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    list(FIND sources ${source} index)
    math(EXPR batch "${index} / 18")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${batch})
  endforeach()
endfunction()

# Gives one of the project's own targets its include path, batches and warnings.
function(shardkeep_configure target)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  shardkeep_batch(${target})
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
    $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety> $<$<BOOL:${SHARDKEEP_WERROR}>:-Werror>)
  get_target_property(type ${target} TYPE)
  if(TARGET shardkeep_headers AND NOT type STREQUAL EXECUTABLE)
    target_precompile_headers(${target} REUSE_FROM shardkeep_headers)
    target_compile_options(${target} PRIVATE -pthread)  # Their options must match.
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # False alarms inside std::string and std::optional.
    target_compile_options(${target} PRIVATE -Wno-restrict -Wno-maybe-uninitialized)
  endif()
endfunction()

# Installs shardkeep_NAME as shardkeep::NAME. A wheel has no libraries to link.
function(shardkeep_export target)
  if(SKBUILD)
    return()
  endif()
  string(REPLACE shardkeep_ "" name ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS ${target} EXPORT shardkeep
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardkeep)
endfunction()

# shardkeep_library(name SOURCES ... [PUBLIC libraries...] [PRIVATE libraries...])
function(shardkeep_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  target_compile_features(${name} INTERFACE cxx_std_20)
  shardkeep_configure(${name})
  shardkeep_export(${name})
endfunction()

# shardkeep_program(name SOURCES ... PRIVATE libraries...): an executable that is installed.
function(shardkeep_program name)
  cmake_parse_arguments(arg "" "" "SOURCES;PRIVATE" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE shardkeep_program ${arg_PRIVATE})
  shardkeep_configure(${name})
  if(SKBUILD)
    install(TARGETS ${name} DESTINATION ${SKBUILD_SCRIPTS_DIR})
  else()
    install(TARGETS ${name} DESTINATION bin)
  endif()
endfunction()
