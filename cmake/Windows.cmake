# Chooses the compiler on Windows, before project(). The kernels are written in the vector extensions
# of GCC and clang, which MSVC lacks, and GCC for Windows misaligns AVX values on the stack.
# It also runs as a script, which the tests use:
#   cmake -P cmake/Windows.cmake
string(CONCAT REGDEEP_NEEDS_CLANG
       "On Windows regdeep_native needs clang, and cannot be built with MSVC or GCC. A plain "
       "`pip install .` fetches clang by itself, if CXX is not set. With --no-build-isolation, run "
       "`pip install ziglang ninja` first. To use LLVM's own installation, set CXX to clang++.")

set(named "${CMAKE_CXX_COMPILER}$ENV{CXX}")
if(named MATCHES "(^|[-/\\])(cl|CL)(\\.exe|\\.EXE)?$")
  message(FATAL_ERROR "The compiler is set to ${named}. ${REGDEEP_NEEDS_CLANG}")
elseif(NOT named AND NOT CMAKE_TOOLCHAIN_FILE)
  # scikit-build-core puts the build's site-packages in CMAKE_PREFIX_PATH.
  find_program(ZIG zig HINTS ${CMAKE_PREFIX_PATH} PATH_SUFFIXES ziglang NO_DEFAULT_PATH NO_CACHE)
  find_program(CLANG clang++ NO_CACHE)
  if(ZIG)
    set(CMAKE_TOOLCHAIN_FILE "${CMAKE_CURRENT_LIST_DIR}/Zig.cmake")
  elseif(CLANG)
    set(CMAKE_CXX_COMPILER "${CLANG}")
  else()
    message(FATAL_ERROR "No clang was found. ${REGDEEP_NEEDS_CLANG}")
  endif()
endif()
if(CMAKE_SCRIPT_MODE_FILE)
  message("${CMAKE_CXX_COMPILER}$ENV{CXX}${CMAKE_TOOLCHAIN_FILE}")
endif()
