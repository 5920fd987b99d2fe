include(FetchContent)
FetchContent_Declare(
  GTest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  GIT_SHALLOW ON
  FIND_PACKAGE_ARGS)
set(INSTALL_GTEST OFF CACHE BOOL "")
set(BUILD_GMOCK OFF CACHE BOOL "")
FetchContent_MakeAvailable(GTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(npu_sim_tests ${test_sources})
target_link_libraries(npu_sim_tests PRIVATE ${core_libraries} GTest::gtest)
compile_by_folder(npu_sim_tests)
add_test(NAME npu_sim_tests COMMAND npu_sim_tests)
