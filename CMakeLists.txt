cmake_minimum_required(VERSION 3.24)
project(moe_fuse LANGUAGES CXX)

# CI makes these errors with CMAKE_COMPILE_WARNING_AS_ERROR; a user's newer compiler must not break an install.
add_compile_options(-Wall -Wextra)

add_subdirectory(kernels/cpu)
add_subdirectory(kernels/ascend)
