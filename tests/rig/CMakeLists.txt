# The rig, which docs/rig.md describes. Nothing here is installed.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# The extension's own objects, linked a second time. The linker keeps the first definition that it
# meets, so gpu.cc's OpenGpu and LoadNccl replace those of the libraries.
add_library(rig_native SHARED gpu.cc $<TARGET_OBJECTS:_native>)
target_link_libraries(rig_native PRIVATE fake_gpu nanobind-static shardkeep_embedded shardkeep_feed)
target_link_options(rig_native PRIVATE -Wl,--allow-multiple-definition,--exclude-libs,ALL)
shardkeep_configure(rig_native)

# A library of its own, since PyTorch brings another Gloo and another Protocol Buffers.
add_library(rig_backend MODULE allocator.cc backend.cc generator.cc host_tensors.cc kernels.cc
                               operators.cc)
target_include_directories(rig_backend SYSTEM PRIVATE ${torch}/include)
target_link_libraries(rig_backend PRIVATE rig_native ${torch}/lib/libc10.so
                      ${torch}/lib/libtorch_cpu.so)
shardkeep_configure(rig_backend)
# PyTorch's headers are slow to compile, so they are read once and not optimised.
set_target_properties(rig_backend PROPERTIES UNITY_BUILD ON)
target_compile_options(rig_backend PRIVATE -O0)
