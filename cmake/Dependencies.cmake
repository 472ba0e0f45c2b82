# ./dev lists the Debian packages that provide these.
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(Protobuf REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(Gloo CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(SQLite3 REQUIRED)
pkg_check_modules(grpcpp REQUIRED IMPORTED_TARGET grpc++)
pkg_check_modules(highway REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

# Reflection registers itself when it is loaded, so the linker must keep it though nothing calls it.
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
add_library(grpc_reflection INTERFACE)
target_link_libraries(grpc_reflection INTERFACE
  "-Wl,--push-state,--no-as-needed,${GRPC_REFLECTION},--pop-state")
