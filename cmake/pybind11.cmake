# Defines torch::pybind11. A module can exchange objects, such as process groups, with torch only if
# both give pybind11's internals the same name. That name holds a version, the compiler and the ABI.

file(STRINGS "${TORCH_DIR}/lib/libtorch_python.so" internals
     REGEX "__pybind11_internals_v[0-9]+_" LIMIT_COUNT 1)
if(NOT internals MATCHES "__pybind11_internals_v([0-9]+)(_[^_]+)(_[^_]+)(_[A-Za-z0-9_]+)__")
  message(FATAL_ERROR "${TORCH_DIR}/lib/libtorch_python.so does not name its pybind11.")
endif()
set(internals_version ${CMAKE_MATCH_1})

add_library(torch::pybind11 INTERFACE IMPORTED)
# pybind11 2, in torch 2.7 and 2.8, would otherwise insist on the compiler release that built torch.
if(internals_version LESS 6)
  target_compile_definitions(torch::pybind11 INTERFACE PYBIND11_COMPILER_TYPE="${CMAKE_MATCH_2}"
                             PYBIND11_STDLIB="${CMAKE_MATCH_3}" PYBIND11_BUILD_ABI="${CMAKE_MATCH_4}")
endif()

foreach(folder IN LISTS torch_headers PYBIND11_HEADERS)
  set(header "${folder}/pybind11/detail/internals.h")
  if(EXISTS "${header}")
    file(STRINGS "${header}" fits REGEX "define PYBIND11_INTERNALS_VERSION ${internals_version}$")
    if(fits)
      target_include_directories(torch::pybind11 INTERFACE "${folder}")
      return()
    endif()
  endif()
endforeach()
message(FATAL_ERROR "This torch was built with a pybind11 whose internals have version "
                    "${internals_version}, and none is installed. With conda, install "
                    "pybind11-abi=${internals_version}. Or let pip isolate the build.")
