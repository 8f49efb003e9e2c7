# A toolchain of the clang in the Python package `ziglang`. It brings the headers and libraries of
# every system, so it needs neither Visual Studio nor an SDK. ZIG_TARGET is as in `zig targets`.
if(NOT ZIG_TARGET)
  set(ZIG_TARGET x86_64-windows-gnu)
endif()
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)

if(ZIG_TARGET MATCHES "macos")
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_SYSTEM_PROCESSOR arm64)
else()
  set(CMAKE_MODULE_LINKER_FLAGS_INIT -s)
  # Zig links what we need of the system by itself.
  set(CMAKE_CXX_STANDARD_LIBRARIES "" CACHE STRING "")
  if(NOT CMAKE_HOST_WIN32)
    set(CMAKE_SYSTEM_NAME Windows)
    set(CMAKE_SYSTEM_PROCESSOR AMD64)
  endif()
endif()

# With a target, zig compiles for that architecture's baseline and not for this processor.
set(CMAKE_CXX_COMPILER "${ZIG}" c++)
set(CMAKE_CXX_COMPILER_TARGET ${ZIG_TARGET})
# By default zig adds debug information, and without optimisation a sanitizer too.
set(CMAKE_CXX_FLAGS_INIT "-g0 -fno-sanitize=undefined")
# Its first link of each kind builds the C++ library, which takes minutes. CMake's probes need none.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "\"${ZIG}\" ar qc <TARGET> <OBJECTS>")
