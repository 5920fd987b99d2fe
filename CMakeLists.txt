cmake_minimum_required(VERSION 3.24)
project(torch_npu_sim LANGUAGES CXX)

set(TORCH_DIR "" CACHE PATH "The torch package to build against; by default, that of Python_EXECUTABLE")
set(NPU_SIM_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")
set(PYBIND11_HEADERS "" CACHE PATH "Where to look for pybind11, if the one beside torch does not fit it")
option(NPU_SIM_OPTIMIZE "Optimise the code that uses torch; without, it compiles sooner" ON)
set(NPU_SIM_APART "" CACHE STRING "A pattern for sources to compile one by one while you edit them")
option(NPU_SIM_BUILD_TESTS "Build the GoogleTest suite" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/torch.cmake)
if(NOT NPU_SIM_OPTIMIZE)
  target_compile_options(torch::headers INTERFACE -O0)
endif()

add_compile_options(-O2 -fno-plt -Wall -Wextra -Wno-missing-field-initializers)
# Warnings name their source file, which should not be a path on the machine that built it.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
add_compile_definitions(NDEBUG)
include_directories(csrc)
set(simd_optimisation -O3)
if(NPU_SIM_SANITIZE)
  set(simd_optimisation -O1 -DNPU_SIM_SANITIZED)
  add_compile_options(-fsanitize=${NPU_SIM_SANITIZE} -fno-sanitize-recover=all -O1 -g1
                      -Wno-maybe-uninitialized)
  add_link_options(-fsanitize=${NPU_SIM_SANITIZE})
endif()

# Object libraries throughout: an archive would drop the files that only register kernels.
function(sources_in result)
  list(TRANSFORM ARGN REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/csrc/\\1/*.cpp")
  file(GLOB found CONFIGURE_DEPENDS ${ARGN})
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Most of a file's cost is torch's headers and templates, so each folder is compiled as one unit.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                        UNITY_BUILD_RELOCATABLE ON)
  get_target_property(sources ${target} SOURCES)
  if(NPU_SIM_APART)
    list(FILTER sources EXCLUDE REGEX "${NPU_SIM_APART}")
  endif()
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()

sources_in(chip_sources chip)
add_library(chip OBJECT ${chip_sources})
function(embed_tables name)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/csrc/chip/)
  file(GLOB tables CONFIGURE_DEPENDS ${ARGN})
  foreach(table IN LISTS tables)
    file(READ ${table} part)
    string(APPEND text "${part}\n")
  endforeach()
  file(CONFIGURE OUTPUT generated/${name}.inc CONTENT "R\"table(@text@)table\"" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tables})
endfunction()
embed_tables(records npu_records/*.txt op_records.txt)
embed_tables(schemas npu_schemas.txt)
target_include_directories(chip PRIVATE ${PROJECT_BINARY_DIR}/generated)

sources_in(target_sources simd/target)
function(add_simd_target name)
  add_library(simd_${name} OBJECT ${target_sources})
  target_compile_definitions(simd_${name} PRIVATE NPU_SIM_TARGET=${name})
  target_compile_options(simd_${name} PRIVATE -fno-strict-aliasing -fno-trapping-math
                         -ffp-contract=fast ${simd_optimisation} ${ARGN})
  set(simd_targets ${simd_targets} simd_${name} PARENT_SCOPE)
endfunction()
add_simd_target(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_simd_target(avx2 -mavx2 -mfma -mf16c)
  # A sanitized build runs only here, and a sanitizer finds nothing in code that cannot run.
  file(STRINGS /proc/cpuinfo host_has_avx512 REGEX "avx512f" LIMIT_COUNT 1)
  if(NPU_SIM_SANITIZE AND NOT host_has_avx512)
    set_source_files_properties(csrc/simd/dispatch.cpp PROPERTIES COMPILE_DEFINITIONS NPU_SIM_NO_AVX512)
  else()
    add_simd_target(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  endif()
endif()

sources_in(core_sources simd kernels runtime runtime/* host op rules launch aten aten/*)
add_library(core OBJECT ${core_sources})
target_link_libraries(core PUBLIC torch::cpu)
compile_by_folder(core)
target_precompile_headers(core PRIVATE <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h>
                          <ATen/TensorIterator.h> <torch/library.h>)
set(core_libraries core chip ${simd_targets})

# Only Python reaches these, so the C++ tests build without them.
sources_in(upper_sources graph npu npu/* trace distributed)
add_library(upper_layers OBJECT ${upper_sources})
target_link_libraries(upper_layers PUBLIC torch::cpu)
compile_by_folder(upper_layers)
target_precompile_headers(upper_layers REUSE_FROM core)

function(add_extension name package)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  install(TARGETS ${name} DESTINATION ${package})
endfunction()

add_extension(_C torch_npu_sim csrc/python/module.cpp csrc/python/trace.cpp
              csrc/python/distributed.cpp csrc/python/graph.cpp csrc/python/testing.cpp)
target_link_libraries(_C PRIVATE torch::python upper_layers ${core_libraries})
compile_by_folder(_C)

add_extension(_native npu_sim_tools csrc/python/tools_module.cpp)
target_link_libraries(_native PRIVATE chip torch::pybind11)
target_compile_definitions(_native PRIVATE NPU_SIM_TORCH_VERSION="${TORCH_VERSION}")

# Libraries ask for torch_npu's version, which follows torch's.
set(dist_info ${PROJECT_BINARY_DIR}/torch_npu.dist-info)
file(CONFIGURE OUTPUT ${dist_info}/METADATA
     CONTENT "Metadata-Version: 2.1\nName: torch_npu\nVersion: @TORCH_VERSION@\n")
file(CONFIGURE OUTPUT ${dist_info}/entry_points.txt
     CONTENT "[torch.backends]\ntorch_npu = torch_npu_sim._registration:register\n")
install(DIRECTORY ${dist_info} DESTINATION torch_npu_sim/dropin)

if(NPU_SIM_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test/cpp)
endif()
