# Gives one of the project's own targets its include path, batches and warnings.
function(shardkeep_configure target)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SHARDKEEP_UNITY} UNITY_BUILD_BATCH_SIZE 12)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
    $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety> $<$<BOOL:${SHARDKEEP_WERROR}>:-Werror>)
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
