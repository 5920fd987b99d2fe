// Every C++ difference between the supported versions of torch.
#pragma once

#include <torch/version.h>

// Torch 2.14 renamed these methods of c10d::Backend. Inline the new names once 2.13 is dropped.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
#define NPU_SIM_ALL_GATHER_SINGLE _allgather_base
#define NPU_SIM_ALL_GATHER_SINGLE_COALESCED allgather_into_tensor_coalesced
#define NPU_SIM_REDUCE_SCATTER_SINGLE _reduce_scatter_base
#define NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_tensor_coalesced
#define NPU_SIM_ALL_TO_ALL_SINGLE alltoall_base
#else
#define NPU_SIM_ALL_GATHER_SINGLE all_gather_single
#define NPU_SIM_ALL_GATHER_SINGLE_COALESCED all_gather_single_coalesced
#define NPU_SIM_REDUCE_SCATTER_SINGLE reduce_scatter_single
#define NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_single_coalesced
#define NPU_SIM_ALL_TO_ALL_SINGLE all_to_all_single
#endif
