# For tools/cross.py, after project(). Zig's own linker takes neither -bundle nor a list of exports,
# so this links as Apple's clang would, with LLVM's linker and a shared C++ library.
string(JOIN " " CMAKE_CXX_CREATE_SHARED_MODULE
       "\"${ZIG}\" clang --target=arm64-apple-macos11.0 -fuse-ld=lld \"--ld-path=${MACOS_LINKER}\""
       "-nostdlib <LINK_FLAGS> -o <TARGET> <OBJECTS> <LINK_LIBRARIES>"
       "\"${MACOS_LIBCXX}\" \"${MACOS_LIBSYSTEM}\"")
