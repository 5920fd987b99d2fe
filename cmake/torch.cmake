# Defines torch::headers, torch::cpu and torch::python, and sets TORCH_VERSION.
# find_package(Torch) would demand a CUDA toolkit of PyPI's default build, and we use no CUDA.

if(NOT TORCH_DIR)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

file(STRINGS "${TORCH_DIR}/version.py" version_line REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"+]*" TORCH_VERSION "${version_line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_DIR}/version.py")

# A wheel holds the headers and libraries. Conda's package links to those of its environment.
file(REAL_PATH "${TORCH_DIR}/lib/libc10.so" c10_library)
cmake_path(GET c10_library PARENT_PATH torch_libraries)
cmake_path(REPLACE_FILENAME torch_libraries include OUTPUT_VARIABLE torch_headers)

add_library(torch::headers INTERFACE IMPORTED)
target_include_directories(torch::headers INTERFACE
                           "${torch_headers}" "${torch_headers}/torch/csrc/api/include")
target_compile_definitions(torch::headers INTERFACE AT_PER_OPERATOR_HEADERS)

# at::parallel_for is inline, and without OpenMP it runs on one thread. Linking torch's own runtime
# makes both share one thread pool.
file(GLOB openmp_runtime "${torch_libraries}/libgomp*.so.1" "${TORCH_DIR}/../torch.libs/libgomp*.so*")
if(NOT openmp_runtime)
  set(openmp_runtime -fopenmp)
endif()

add_library(torch::cpu INTERFACE IMPORTED)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  target_compile_options(torch::cpu INTERFACE
                         "SHELL:-Xclang -include -Xclang compat/clang_parallel.h")
else()
  target_compile_options(torch::cpu INTERFACE -fopenmp)
endif()
target_link_libraries(torch::cpu INTERFACE torch::headers "${TORCH_DIR}/lib/libc10.so"
                      "${TORCH_DIR}/lib/libtorch_cpu.so" ${openmp_runtime})

include(${CMAKE_CURRENT_LIST_DIR}/pybind11.cmake)
add_library(torch::python INTERFACE IMPORTED)
target_link_libraries(torch::python INTERFACE torch::pybind11 torch::cpu
                      "${TORCH_DIR}/lib/libtorch_python.so")
