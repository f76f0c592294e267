cmake_minimum_required(VERSION 3.21)
project(engine LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "engine runs on Linux only: it is built on memfd and futexes")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
include_directories("${PROJECT_SOURCE_DIR}")

include(cmake/ccache.cmake)
include(cmake/kernels.cmake)

# Without this, instances of the standard library's templates would be exported too.
set(exports "${PROJECT_BINARY_DIR}/exports.map")
file(CONFIGURE OUTPUT "${exports}" CONTENT "{ global: PyInit_*; local: *; };\n")

include(cmake/optional.cmake)

# A small call is mostly jumps into Python's library and clearing small structures, at which `rep stos` is slow.
include(CheckCXXCompilerFlag)
set(memset_strategy -mmemset-strategy=vector_loop:512:noalign,libcall:-1:noalign)
check_cxx_compiler_flag(${memset_strategy} HAS_MEMSET_STRATEGY)
set(call_options -fno-plt $<$<BOOL:${HAS_MEMSET_STRATEGY}>:${memset_strategy}>)

# Cython finds a module's declarations by the name under which it is installed.
set(declarations "${PROJECT_BINARY_DIR}/declarations")
file(MAKE_DIRECTORY "${declarations}/engine")
foreach(adapter IN ITEMS tensorflow torch)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/adapters/${adapter}" "${declarations}/engine/${adapter}" SYMBOLIC)
endforeach()

# Parsing these headers would be half the time that a module takes to compile.
set(empty_source "${PROJECT_BINARY_DIR}/headers.cpp")
file(CONFIGURE OUTPUT "${empty_source}" CONTENT "")
add_library(headers OBJECT "${empty_source}")
target_precompile_headers(headers PRIVATE
  <Python.h> <atomic> <cmath> <ios> <map> <memory> <mutex> <stdexcept> <string> <unordered_map> <vector>)
add_library(module_options INTERFACE)
target_compile_definitions(module_options INTERFACE PY_SSIZE_T_CLEAN)
target_compile_options(module_options INTERFACE -fno-strict-aliasing ${call_options})
target_link_libraries(module_options INTERFACE Python::Module Threads::Threads)
target_link_libraries(headers PRIVATE module_options)

# Every .pyx is one extension module.
set(ENGINE_LEAVE_OUT "" CACHE STRING "A regular expression for the .pyx files that are not to be built")
file(GLOB_RECURSE modules RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS engine/*.pyx adapters/*.pyx)
list(REMOVE_ITEM modules ${left_out} "")
if(ENGINE_LEAVE_OUT)
  list(FILTER modules EXCLUDE REGEX "${ENGINE_LEAVE_OUT}")
endif()
set(translations "")
foreach(source IN LISTS modules)
  string(REGEX REPLACE "^adapters/" "engine/" installed "${source}")
  get_filename_component(folder "${installed}" DIRECTORY)
  get_filename_component(name "${source}" NAME_WE)
  string(REPLACE "/" "." target "${folder}/${name}")
  list(APPEND translations "${PROJECT_BINARY_DIR}/${target}.cpp")
  Python_add_library(${target} MODULE WITH_SOABI "${PROJECT_BINARY_DIR}/${target}.cpp")
  add_dependencies(${target} translate)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME "${name}" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
  if(NOT source STREQUAL "engine/backends/gloo/_groups.pyx")  # it is compiled as C++20
    target_precompile_headers(${target} REUSE_FROM headers)
  endif()
  target_link_libraries(${target} PRIVATE module_options kernels ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}")
  install(TARGETS ${target} DESTINATION "${folder}")
endforeach()

# This runs in every build, and finds out by itself which modules have changed.
add_custom_target(translate
  COMMAND Python::Interpreter "${PROJECT_SOURCE_DIR}/cmake/translate.py" ${modules}
  BYPRODUCTS ${translations}
  COMMENT "Translating the Cython modules that have changed"
  USES_TERMINAL VERBATIM)

# Its loops move one element at a time.
target_compile_options(engine.backends._views PRIVATE -funroll-loops)

if(TARGET engine.net._tls)
  target_link_libraries(engine.net._tls PRIVATE OpenSSL::SSL)
endif()
if(TARGET engine.backends.gloo._groups)
  target_link_libraries(engine.backends.gloo._groups PRIVATE engine_gloo)
endif()
