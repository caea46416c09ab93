cmake_minimum_required(VERSION 3.20)
project(elinvar LANGUAGES CXX)

option(ELINVAR_WERROR "Treat warnings as errors" OFF)
option(ELINVAR_CHECK_ONLY "Build the stand-alone kernel check instead of the Python module" OFF)
option(ELINVAR_EMULATE_AVX512 "Build the AVX-512 set over SIMDe, to check it on AVX2" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(arithmetic INTERFACE)
# Exactness rests on the first two: the compiler may neither fuse nor reorder float operations.
target_compile_options(arithmetic INTERFACE
  -ffp-contract=off -fno-fast-math -fno-math-errno -fno-strict-aliasing
  -Wall -Wextra $<$<BOOL:${ELINVAR_WERROR}>:-Werror>)
if(ELINVAR_EMULATE_AVX512)
  target_compile_definitions(arithmetic INTERFACE ELINVAR_EMULATE_AVX512)
endif()

add_library(core STATIC
  csrc/attention.cpp csrc/device.cpp csrc/experts.cpp csrc/linear.cpp csrc/matrix.cpp
  csrc/operations.cpp csrc/program.cpp csrc/sampler.cpp csrc/self_check.cpp csrc/thread_pool.cpp)
target_link_libraries(core PUBLIC arithmetic Threads::Threads)

function(add_kernel_set name)
  add_library(${name} OBJECT csrc/kernel_set.cpp)
  target_link_libraries(${name} PRIVATE arithmetic)
  target_compile_definitions(${name} PRIVATE ELINVAR_SET=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_kernel_set(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(neon -march=armv8.2-a+dotprod)
else()
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_kernel_set(avx2 ${avx2_flags})
  if(ELINVAR_EMULATE_AVX512)
    add_kernel_set(avx512 ${avx2_flags} -DELINVAR_OVER_SIMDE -Wno-psabi -O1)
  else()
    add_kernel_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  endif()
endif()

if(ELINVAR_CHECK_ONLY)
  add_executable(check_kernels csrc/check_main.cpp)
  target_link_libraries(check_kernels PRIVATE core)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_kernels PRIVATE core)
  install(TARGETS _kernels LIBRARY DESTINATION elinvar/backend/cpu)
endif()
