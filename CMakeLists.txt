cmake_minimum_required(VERSION 3.20)
project(elinvar LANGUAGES CXX)

option(ELINVAR_WERROR "Treat warnings as errors" OFF)
option(ELINVAR_CHECK_ONLY "Build the stand-alone kernel check instead of the Python module" OFF)
option(ELINVAR_EMULATE_AVX512 "Build the AVX-512 set over SIMDe, to check it on AVX2" OFF)
option(ELINVAR_SANITIZE "Stop at the first fault that ASan or UBSan finds" OFF)
set(ELINVAR_UNUSED_ISAS "" CACHE STRING "Sets that a test's build will not run, and so leaves out")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(arithmetic INTERFACE)
target_include_directories(arithmetic INTERFACE csrc)
# Exactness rests on the first two: the compiler may neither fuse nor reorder float operations.
target_compile_options(arithmetic INTERFACE
  -ffp-contract=off -fno-fast-math -fno-math-errno -fno-strict-aliasing
  -Wall -Wextra $<$<BOOL:${ELINVAR_WERROR}>:-Werror>)
if(ELINVAR_EMULATE_AVX512)
  # Kernels with SIMDe inlined into them would take minutes to compile.
  target_compile_options(arithmetic INTERFACE -Og)
  target_compile_definitions(arithmetic INTERFACE ELINVAR_EMULATE_AVX512 always_inline=unused)
endif()
if(ELINVAR_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  # Inlined, unrolled kernels with a check at every access would take minutes each to compile.
  target_compile_options(arithmetic INTERFACE ${sanitizers} -Og -g1 -fno-sanitize-address-use-after-scope
    --param=asan-instrumentation-with-call-threshold=0)
  target_compile_definitions(arithmetic INTERFACE always_inline=unused _GLIBCXX_ASSERTIONS)
  target_link_options(arithmetic INTERFACE ${sanitizers})
endif()

file(GLOB op_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
file(GLOB runtime_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp csrc/isa/*.cpp)
# Objects and not an archive, from which the linker would drop the operations: nothing calls them by name.
add_library(core OBJECT ${runtime_sources} ${op_sources})
target_link_libraries(core PUBLIC arithmetic Threads::Threads)
# Reading this header would be half of each operation's time to compile.
target_precompile_headers(core PRIVATE csrc/runtime/op.h)

# These are compiled once for each instruction set, and so is any operation with a kernel of its own.
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/formats/*.cpp csrc/kernels/*.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${op_sources})
foreach(source IN LISTS op_sources)
  file(STRINGS "${source}" has_kernel REGEX "^#ifdef ELINVAR_ISA")
  if(has_kernel)
    list(APPEND kernel_sources "${source}")
  endif()
endforeach()

# A set that only adds int8 dot products to its base compiles only these. See csrc/isa/dispatch.h.
set(dot_sources csrc/formats/registry.cpp csrc/kernels/integer_attention.cpp)

function(add_isa name)
  cmake_parse_arguments(PARSE_ARGV 1 isa "" BASE FLAGS)
  if(name IN_LIST ELINVAR_UNUSED_ISAS)
    set(left_out ${left_out} Isa::${name} PARENT_SCOPE)
    return()
  endif()
  if(isa_BASE)
    add_library(${name} OBJECT ${dot_sources})
    target_compile_definitions(${name} PRIVATE ELINVAR_BASE_ISA=${isa_BASE})
  else()
    add_library(${name} OBJECT ${kernel_sources})
  endif()
  target_link_libraries(${name} PRIVATE arithmetic)
  target_compile_definitions(${name} PRIVATE ELINVAR_ISA=${name})
  target_compile_options(${name} PRIVATE ${isa_FLAGS})
  target_sources(core INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()

# A Mac builds for CMAKE_OSX_ARCHITECTURES, whatever its own processor is.
set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()

add_isa(scalar)
if(processor MATCHES "^(aarch64|arm64)$")
  add_isa(neon FLAGS -march=armv8.2-a+dotprod)
  add_isa(i8mm BASE neon FLAGS -march=armv8.2-a+dotprod+i8mm)
elseif(processor MATCHES "^(x86_64|amd64|AMD64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_isa(avx2 FLAGS ${avx2_flags})
  # Its one further instruction is written in assembly, so it needs no flag.
  add_isa(avx_vnni BASE avx2 FLAGS ${avx2_flags})
  if(ELINVAR_EMULATE_AVX512)
    add_isa(avx512 FLAGS ${avx2_flags} -DELINVAR_OVER_SIMDE -Wno-psabi)
    # Reading SIMDe would be most of each kernel's time to compile.
    target_precompile_headers(avx512 PRIVATE csrc/isa/simde.h)
  else()
    add_isa(avx512 FLAGS ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  endif()
else()
  message(FATAL_ERROR "Elinvar builds for either x86-64 or 64-bit Arm, not for ${processor}")
endif()
list(JOIN left_out "," left_out)
target_compile_definitions(arithmetic INTERFACE ELINVAR_UNUSED_ISAS=${left_out})

if(ELINVAR_CHECK_ONLY)
  add_executable(check_kernels csrc/check_main.cpp)
  target_link_libraries(check_kernels PRIVATE core)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS csrc/python/bindings.cpp)
  target_link_libraries(_kernels PRIVATE core)
  install(TARGETS _kernels LIBRARY DESTINATION elinvar/backend/cpu)
endif()
