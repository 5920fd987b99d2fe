// This folder holds every C++ difference between the supported versions of torch.
#pragma once

#include <torch/version.h>

#define NPU_SIM_TORCH_BEFORE(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR < (major) * 100 + (minor))
