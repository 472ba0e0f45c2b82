# Reflection registers itself when it is loaded, so the linker must keep it though nothing calls it.
add_library(grpc_reflection INTERFACE)
target_link_libraries(grpc_reflection INTERFACE
  "-Wl,--push-state,--no-as-needed,$<TARGET_FILE:gRPC::grpc++_reflection>,--pop-state")

# Messages and service stubs are separate libraries, so that logic can use the first without gRPC.
set(out ${CMAKE_CURRENT_BINARY_DIR})
set(messages "")
set(stubs "")
file(GLOB schemas CONFIGURE_DEPENDS shardkeep/v1/*.proto)
foreach(name model mesh job gradients keeping feed coordinator peer worker)
  set(base ${out}/shardkeep/v1/${name})
  add_custom_command(
    OUTPUT ${base}.pb.cc ${base}.pb.h ${base}.grpc.pb.cc ${base}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} --grpc_out=${out}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> shardkeep/v1/${name}.proto
    DEPENDS ${schemas})
  list(APPEND messages ${base}.pb.cc)
  if(name MATCHES "coordinator|peer|worker")
    list(APPEND stubs ${base}.grpc.pb.cc)
  endif()
endforeach()

add_library(shardkeep_messages STATIC ${messages})
target_include_directories(shardkeep_messages SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
target_link_libraries(shardkeep_messages PUBLIC protobuf::libprotobuf)

add_library(shardkeep_stubs STATIC ${stubs})
target_link_libraries(shardkeep_stubs PUBLIC shardkeep_messages gRPC::grpc++)
set_target_properties(shardkeep_stubs PROPERTIES UNITY_BUILD ${SHARDKEEP_UNITY})
shardkeep_export(shardkeep_messages)
shardkeep_export(shardkeep_stubs)

# Precompiled headers save Clang a third of an unoptimised build. They save GCC little.
if(CMAKE_BUILD_TYPE STREQUAL "Debug" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  file(CONFIGURE OUTPUT headers.cc CONTENT "")
  add_library(shardkeep_headers OBJECT ${out}/headers.cc)
  target_link_libraries(shardkeep_headers PRIVATE shardkeep_messages)
  target_compile_options(shardkeep_headers PRIVATE -pthread)
  target_precompile_headers(shardkeep_headers PRIVATE <filesystem> <thread> <absl/status/statusor.h>
    <absl/strings/str_format.h> <absl/synchronization/mutex.h> <shardkeep/v1/coordinator.pb.h>
    <shardkeep/v1/peer.pb.h> <shardkeep/v1/worker.pb.h>)
endif()
