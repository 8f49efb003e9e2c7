cmake_minimum_required(VERSION 3.24)
if(CMAKE_HOST_WIN32)
  include(cmake/Windows.cmake)
endif()
project(regdeep_native LANGUAGES CXX)
if(CMAKE_HOST_WIN32 AND (MSVC OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "The compiler is ${CMAKE_CXX_COMPILER}. ${REGDEEP_NEEDS_CLANG}")
endif()

set(REGDEEP_CUDA "AUTO" CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if an nvcc can")
set(REGDEEP_CUDA_ARCHITECTURES "" CACHE STRING
    "As CMAKE_CUDA_ARCHITECTURES, or `release`. Empty: TORCH_CUDA_ARCH_LIST, this machine's, or PTX")
option(REGDEEP_STRICT "Fail on compiler warnings and on register spills" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Link-time optimisation could move code from one instruction set into another.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

if(CMAKE_CROSSCOMPILING)
  set(PYBIND11_USE_CROSSCOMPILING ON)
  find_package(Python REQUIRED COMPONENTS Development.Module)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(pybind11 CONFIG REQUIRED)

# show_config() prints CUDA_NOTE: the architectures, or why there are none.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(NO_CUDA "they are built only on Linux, which on Windows means under WSL 2")
  if(REGDEEP_CUDA AND NOT REGDEEP_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "The CUDA kernels were asked for, but ${NO_CUDA}.")
  endif()
elseif(REGDEEP_CUDA)
  include(cmake/Nvcc.cmake)
else()
  set(NO_CUDA "REGDEEP_CUDA was OFF")
endif()
if(NOT NO_CUDA)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  list(JOIN CMAKE_CUDA_ARCHITECTURES ", " CUDA_NOTE)
else()
  set(CUDA_NOTE "${NO_CUDA}")
endif()
message(STATUS "CUDA kernels: ${CUDA_NOTE}")

include_directories(csrc)
if(REGDEEP_STRICT)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warning-as-error>")
endif()

# Makes one translation unit of all files that match. Alone, each would spend a third to a half of
# its time on headers and templates that the others have too. CMake's own unity builds take CUDA only
# from 3.31 on.
function(join_sources joined)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n")
  list(JOIN sources "" text)
  file(CONFIGURE OUTPUT ${joined} CONTENT "${text}" @ONLY)
endfunction()
join_sources(bindings.cpp csrc/module.cpp csrc/*/bind*.cpp)
join_sources(cpu.cpp csrc/*/cpu*.cpp)
join_sources(cuda.cu csrc/*/cuda*.cu)

# No OpenMP runtime is linked: pool.cpp calls torch's.
add_library(bindings OBJECT ${PROJECT_BINARY_DIR}/bindings.cpp csrc/common/pool.cpp
            csrc/common/processor.cpp csrc/common/system.cpp)
target_link_libraries(bindings PRIVATE pybind11::module)
# No exception leaves the module, so their classes need not be exported.
target_compile_definitions(bindings PRIVATE PYBIND11_EXPORT_EXCEPTION=)
if(WIN32)
  # Before 3.12, Python's header takes a pointer for 32 bits with any compiler but MSVC.
  target_compile_definitions(bindings PRIVATE MS_WIN64=)
endif()
pybind11_add_module(_C)
target_link_libraries(_C PRIVATE bindings ${CMAKE_DL_LIBS})
if(APPLE)
  # dyld would merge any weak symbol, such as an instance of a template, with other libraries' copies.
  target_link_options(_C PRIVATE LINKER:-exported_symbol,_PyInit__C)
elseif(MINGW AND NOT ZIG)
  # Python does not search PATH for the compiler's own libraries. Zig always links them so.
  target_link_options(_C PRIVATE -static)
endif()
target_compile_definitions(bindings PRIVATE "REGDEEP_CUDA_NOTE=\"${CUDA_NOTE}\"")
install(TARGETS _C DESTINATION regdeep_native)

function(add_instruction_set name)
  add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/cpu.cpp)
  target_compile_definitions(${name} PRIVATE REGDEEP_ISA=${name})
  target_compile_options(${name} PRIVATE -fopenmp-simd -ffp-contract=fast -fno-math-errno
                         -fno-trapping-math ${ARGN})
  # GCC would carry neighbours from tap to tap in registers that the sums need, and would finish one
  # pixel's long chain of operations before it starts the next.
  target_compile_options(${name} PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-fno-predictive-commoning;-fschedule-insns;-fsched-pressure>")
endfunction()

# The longest to compile come first.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(WIDER avx2 avx512)
  # Clang would use gathers, which Intel's microcode has made slower than single loads.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
    set(NO_GATHERS -mno-gather -mno-scatter)
  endif()
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c
                      -mprefer-vector-width=512 ${NO_GATHERS})
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # Only CPUs without AVX2 run it, and -O3 would add half to its build time.
  add_instruction_set(baseline "$<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:-O2$<SEMICOLON>-ftree-vectorize$<SEMICOLON>-fpeel-loops>")
else()
  add_instruction_set(baseline)
endif()
# Oldest first: of the copies of a standard-library template, the linker keeps the first.
target_link_libraries(_C PRIVATE baseline ${WIDER})

if(NOT NO_CUDA)
  add_library(cuda_kernels OBJECT ${PROJECT_BINARY_DIR}/cuda.cu)
  target_compile_options(cuda_kernels PRIVATE --expt-relaxed-constexpr)
  target_compile_definitions(bindings PRIVATE REGDEEP_WITH_CUDA)
  target_link_libraries(_C PRIVATE cuda_kernels)
  # The static runtime's symbols stay private, so they cannot meet those of torch's runtime.
  target_link_options(_C PRIVATE -Wl,--exclude-libs,ALL)
endif()
