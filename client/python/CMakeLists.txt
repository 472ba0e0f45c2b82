find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE
  commits.cc transfers.cc exit_guard.cc feed.cc meshes.cc native.cc)
target_link_libraries(_native PRIVATE shardkeep_embedded shardkeep_feed)
target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
shardkeep_configure(_native)
install(TARGETS _native LIBRARY DESTINATION shardkeep)

set(stub ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi)
nanobind_add_stub(_native_stub MODULE _native OUTPUT ${stub} DEPENDS _native
  PYTHON_PATH $<TARGET_FILE_DIR:_native> PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt)
if(SKBUILD_STATE STREQUAL "editable")
  # mypy looks for the stub beside the sources. If they are read-only, the copy is skipped.
  add_custom_command(TARGET _native_stub POST_BUILD COMMAND
    ${CMAKE_COMMAND} -E copy_if_different ${stub} ${CMAKE_CURRENT_SOURCE_DIR}/shardkeep/ || true)
else()
  install(FILES ${stub} DESTINATION shardkeep)
endif()
