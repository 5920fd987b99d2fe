#include <gtest/gtest.h>

#include <cstdlib>

#include "launch/install.h"

int main(int argc, char** argv) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread has started.
  setenv("NPU_SIM_SOC", "Ascend950", 1);
  setenv("NPU_SIM_DEVICES", "4", 1);
  unsetenv("ASCEND_RT_VISIBLE_DEVICES");
  // NOLINTEND(concurrency-mt-unsafe)
  npu_sim::launch::install();
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
