cmake_minimum_required(VERSION 3.18)
project(kvrelay LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# pip puts nanobind in a new temporary folder for each build, and to a compiler cache another path is
# another file. A copy in the build folder has the same path every time.
if(CMAKE_CXX_COMPILER_LAUNCHER AND NB_DIR)
  file(COPY "${NB_DIR}/" DESTINATION "${CMAKE_BINARY_DIR}/nanobind")
  set(NB_DIR "${CMAKE_BINARY_DIR}/nanobind")
endif()

# The kernels are one source file, compiled once per instruction set. The compiler may not fuse
# multiplies and adds by itself: it would fuse them differently in each tile shape, and a row's bits
# would depend on its batch.
set(kernel_objects)
macro(add_kernel_set isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/kernel_set.cpp)
  target_include_directories(kernels_${isa} PRIVATE csrc)
  target_compile_definitions(kernels_${isa} PRIVATE KVRELAY_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  # GCC 12 warns of the undefined vectors in its own intrinsics.
  target_compile_options(kernels_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  list(APPEND kernel_objects $<TARGET_OBJECTS:kernels_${isa}>)
endmacro()

# Weakest first. The linker keeps the first copy of an inline function from the standard library,
# so in this order no set ends up calling a copy that was built for a newer CPU.
add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_set(avx2 -mavx2 -mfma -mf16c)
  add_kernel_set(avx2_vnni -mavx2 -mfma -mf16c -mavxvnni)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_kernel_set(avx512 ${avx512_flags})
  add_kernel_set(avx512_vnni ${avx512_flags} -mavx512vnni)
  add_kernel_set(avx512_bf16 ${avx512_flags} -mavx512vnni -mavx512bf16)
  add_kernel_set(amx ${avx512_flags} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-int8 -mamx-bf16)
endif()

nanobind_add_module(_core NOMINSIZE csrc/python/module.cpp csrc/python/program.cpp csrc/python/lane.cpp
                    csrc/isa.cpp csrc/thread_pool.cpp csrc/lane/lane.cpp)
target_include_directories(_core PRIVATE csrc)
target_link_libraries(_core PRIVATE ${kernel_objects} Threads::Threads)
install(TARGETS _core LIBRARY DESTINATION kvrelay_kernels/native)
