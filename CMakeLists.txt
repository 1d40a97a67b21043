# Builds the CPU kernels once per instruction set, each as a library of its own, so that no
# function compiled for a newer processor can be linked into the code for an older one.
cmake_minimum_required(VERSION 3.18)
project(xpu_llm_kernels LANGUAGES CXX)

include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS xpu_llm/backends/cpu/csrc/*.cpp)

function(add_kernels name)
  string(TOUPPER ${name} macro)
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES PREFIX libkernels_ CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_definitions(${name} PRIVATE XL_ISA_${macro})
  # The compiler must not fuse a multiply and an add in one tile shape and not in another.
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # These passes reorder a register tile's operations until it no longer fits the registers.
    target_compile_options(${name} PRIVATE -fno-tree-reassoc -fno-tree-ter)
    target_compile_options(${name} PRIVATE -Wno-maybe-uninitialized -Wno-uninitialized)  # fire in its own headers
  endif()
  target_link_libraries(${name} PRIVATE Threads::Threads)
  install(TARGETS ${name} DESTINATION xpu_llm/backends/cpu/lib)
endfunction()

add_library(enqueue MODULE xpu_llm/backends/opencl/csrc/enqueue.cpp)
target_compile_features(enqueue PRIVATE cxx_std_17)
target_compile_options(enqueue PRIVATE -O2 -Wall -Wextra)
install(TARGETS enqueue DESTINATION xpu_llm/backends/opencl/lib)

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  add_kernels(avx2 ${avx2})
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernels(avx512_vnni ${avx512})
  check_cxx_compiler_flag(-mamx-int8 has_amx)
  if(has_amx)
    add_kernels(amx ${avx512} -mamx-tile -mamx-int8)
  endif()
  check_cxx_compiler_flag(-mavxvnni has_avx_vnni)
  if(has_avx_vnni)
    add_kernels(avx_vnni ${avx2} -mavxvnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
