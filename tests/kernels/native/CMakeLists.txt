cmake_minimum_required(VERSION 3.24)
project(moe_fuse_driver LANGUAGES CXX)

set(CMAKE_UNITY_BUILD ON)  # parses the standard headers once
add_subdirectory(../../../kernels/cpu kernels EXCLUDE_FROM_ALL)

# A level takes long to compile, so those that a test will not run keep only their names.
get_directory_property(targets DIRECTORY ../../../kernels/cpu BUILDSYSTEM_TARGETS)
foreach(target IN LISTS targets)
  get_target_property(sources ${target} SOURCES)
  string(REPLACE moe_fuse_ "" level ${target})
  if(sources STREQUAL "simd/level.cc" AND NOT level IN_LIST LEVELS)
    set_property(TARGET ${target} PROPERTY SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/unused_level.cc)
    target_compile_definitions(${target} PRIVATE LEVEL_NAME="${level}")
  endif()
endforeach()

find_package(Threads REQUIRED)
add_executable(driver driver.cc)
target_compile_features(driver PRIVATE cxx_std_20)
target_compile_options(driver PRIVATE -O0)
target_link_libraries(driver PRIVATE moe_fuse_core Threads::Threads)
