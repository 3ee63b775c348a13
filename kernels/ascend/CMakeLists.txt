# Builds the emulator: the operator package's own sources over stand-ins for CANN's headers.
# CANN builds the package itself from a project that msopgen makes, and does not read this file.
cmake_minimum_required(VERSION 3.24)
project(moe_fuse_ascend LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The files are small beside the standard headers that each reads, and -O3 costs build time for little.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

add_library(ascend_chip STATIC
  emulator/chip/core.cpp
  emulator/chip/global_memory.cpp
  emulator/chip/pipes.cpp
  emulator/chip/unified_buffer.cpp)
target_include_directories(ascend_chip PUBLIC emulator emulator/include .)

# CANN compiles a kernel once for each combination of types. Here they share a file, which builds much faster.
file(READ emulator/variant.cpp.in variant_template)
set(variants "")
function(add_variant type stem first_input in out)
  string(CONFIGURE "${variant_template}" variant @ONLY)
  set(variants "${variants}${variant}" PARENT_SCOPE)
endfunction()

add_variant(MoeFuseDispatch moe_fuse_dispatch IDS int32_t int32_t)
foreach(data IN ITEMS half bfloat16_t float)
  add_variant(MoeFuseRouter moe_fuse_router LOGITS ${data} float)
  add_variant(MoeFuseGather moe_fuse_gather X ${data} ${data})
  add_variant(MoeFuseGroupedMatmul moe_fuse_grouped_matmul X ${data} float)
  add_variant(MoeFuseNarrowMatmul moe_fuse_narrow_matmul X ${data} float)
  add_variant(MoeFuseActivation moe_fuse_activation PRODUCTS float ${data})
  add_variant(MoeFuseCombine moe_fuse_combine ROWS ${data} ${data})
endforeach()
foreach(data IN ITEMS half bfloat16_t)
  add_variant(MoeFuseGroupedMatmul moe_fuse_grouped_matmul X ${data} ${data})
  add_variant(MoeFuseNarrowMatmul moe_fuse_narrow_matmul X ${data} ${data})
endforeach()
file(GENERATE OUTPUT variants.cpp CONTENT "${variants}")

file(GLOB host_sources CONFIGURE_DEPENDS op_host/*.cpp framework/onnx_plugin/*.cc)
add_library(moe_fuse_emulator MODULE emulator/run_node.cpp ${CMAKE_CURRENT_BINARY_DIR}/variants.cpp ${host_sources})
target_include_directories(moe_fuse_emulator PRIVATE op_host)
target_link_libraries(moe_fuse_emulator PRIVATE ascend_chip)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/variants.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
install(TARGETS moe_fuse_emulator DESTINATION moe_fuse)
