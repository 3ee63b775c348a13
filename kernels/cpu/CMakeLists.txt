cmake_minimum_required(VERSION 3.24)
project(moe_fuse_cpu LANGUAGES CXX)

option(MOE_FUSE_EMULATE_AVX512 "For tests: build the levels above AVX2 on SIMDe, so that they run on AVX2" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The loops that matter are vectorised and unrolled by hand; -O3 would only lengthen the build.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE ${CMAKE_CXX_FLAGS_RELEASE})
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
# Multiply-adds are fused where the source says so and nowhere else, so that every tile rounds alike.
add_compile_options(-Wall -Wextra -ffp-contract=off)

# The kernels, which know nothing of onnxruntime.
add_library(moe_fuse_core STATIC
  core/attention.cc core/chain.cc core/combine.cc core/dense_gather.cc core/dense_matmul.cc
  core/grouped_matmul.cc core/level.cc core/node.cc core/routing.cc core/steps.cc core/tensor.cc)
target_include_directories(moe_fuse_core INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})

# Only these files get instruction-set flags. core/level.cc picks among them at run time.
function(add_level name)
  add_library(moe_fuse_${name} OBJECT simd/level.cc)
  string(REGEX REPLACE "_.*" "" width ${name})
  target_compile_options(moe_fuse_${name} PRIVATE -DMOE_FUSE_LEVEL=${name} -DMOE_FUSE_ROWS=${width}_rows ${ARGN})
  target_sources(moe_fuse_core PRIVATE $<TARGET_OBJECTS:moe_fuse_${name}>)
endfunction()

add_level(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  if(MOE_FUSE_EMULATE_AVX512)
    target_compile_definitions(moe_fuse_core PRIVATE MOE_FUSE_EMULATE_AVX512)
    set(avx512 -DMOE_FUSE_EMULATE_AVX512 -Wno-psabi)
    set(avx_vnni ${avx512})
  else()
    set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    set(avx_vnni -mavxvnni)
    set(vnni -mavx512vnni)
    set(bf16 -mavx512bf16)
  endif()
  add_level(avx2 ${avx2} -DMOE_FUSE_AVX2)
  # GCC 10 and binutils 2.35 lack AVX-VNNI.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -mavxvnni)
  check_cxx_source_compiles([[int main() { asm("%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0" :); }]] MOE_FUSE_HAS_AVX_VNNI)
  if(MOE_FUSE_HAS_AVX_VNNI)
    target_compile_definitions(moe_fuse_core PRIVATE MOE_FUSE_HAS_AVX_VNNI)
    add_level(avx2_vnni -DMOE_FUSE_BASE=avx2 ${avx2} ${avx_vnni} -DMOE_FUSE_AVX2 -DMOE_FUSE_BYTE_DOT)
  endif()
  list(APPEND avx512 ${avx2} -DMOE_FUSE_AVX512)
  add_level(avx512 ${avx512})
  add_level(avx512_vnni -DMOE_FUSE_BASE=avx512 ${avx512} ${vnni} -DMOE_FUSE_BYTE_DOT)
  add_level(avx512_bf16 -DMOE_FUSE_BASE=avx512_vnni
    ${avx512} ${vnni} ${bf16} -DMOE_FUSE_BYTE_DOT -DMOE_FUSE_BF16_DOT)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # GCC would hoist a tile's loads before it allocates registers, and then spill the sums.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_level(neon -DMOE_FUSE_NEON)
  add_level(neon_dot -DMOE_FUSE_BASE=neon -march=armv8.2-a+dotprod -DMOE_FUSE_NEON -DMOE_FUSE_BYTE_DOT)
  add_level(neon_bf16 -DMOE_FUSE_BASE=neon_dot
    -march=armv8.2-a+dotprod+bf16 -DMOE_FUSE_NEON -DMOE_FUSE_BYTE_DOT -DMOE_FUSE_BF16_DOT)
endif()

add_library(moe_fuse MODULE binding/library.cc)
target_link_libraries(moe_fuse PRIVATE moe_fuse_core)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # onnxruntime unloads the library with the session options, which a session may outlive.
  target_link_options(moe_fuse PRIVATE LINKER:-z,nodelete)
endif()
install(TARGETS moe_fuse LIBRARY DESTINATION moe_fuse)
