cmake_minimum_required(VERSION 3.18...3.31)
project(vllm_cpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")  # The loops that matter are unrolled by hand.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Without contraction, the same expression rounds the same way in every tile.
set(options -Wall -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

option(SANITIZE "Check every memory access, with AddressSanitizer" OFF)
if(SANITIZE)
  # Checks as calls, rather than inline, build in half the time.
  list(APPEND options -O1 -fsanitize=address -fno-sanitize-address-use-after-scope
    --param=asan-instrumentation-with-call-threshold=0)
  add_link_options(-fsanitize=address)
endif()

nanobind_add_module(_native NOMINSIZE
  csrc/array.cpp csrc/attention.cpp csrc/experts.cpp csrc/gates.cpp csrc/linear.cpp csrc/lora.cpp
  csrc/machine.cpp csrc/module.cpp csrc/packed.cpp csrc/pool.cpp csrc/rows.cpp csrc/sampling.cpp
  csrc/state.cpp)
target_compile_options(_native PRIVATE ${options})
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/simd/kernels.cpp)
  target_compile_definitions(${name} PRIVATE ISA=${name})
  target_compile_options(${name} PRIVATE ${options} ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  target_compile_definitions(_native PRIVATE VLLM_X86)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16
    -mavx512vnni -Wno-uninitialized)  # GCC 12 warns of its own intrinsics.
endif()

install(TARGETS _native LIBRARY DESTINATION vllm_cpu)
