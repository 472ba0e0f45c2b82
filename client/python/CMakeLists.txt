find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOMINSIZE commits.cc meshes.cc native.cc)
target_link_libraries(_native PRIVATE shardkeep_embedded)
target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
shardkeep_configure(_native)
install(TARGETS _native LIBRARY DESTINATION shardkeep)
