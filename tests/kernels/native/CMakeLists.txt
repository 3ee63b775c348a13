cmake_minimum_required(VERSION 3.24)
project(moe_fuse_driver LANGUAGES CXX)

add_subdirectory(../../../kernels/cpu kernels EXCLUDE_FROM_ALL)
find_package(Threads REQUIRED)
add_executable(driver driver.cc)
target_compile_features(driver PRIVATE cxx_std_20)
target_link_libraries(driver PRIVATE moe_fuse_core Threads::Threads)
