// CUDA on the CPU: the one header that every emulated translation unit starts with.
#pragma once

#define KG_EMULATED 1
#define KG_CUDA_ARCH 800
#define CUDART_VERSION 12000
#define CUDA_VERSION 12000

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(...) ((void)0)
// Blocks run one after another, so one copy serves them all. translate.py gives most arrays a guarded region.
#define __shared__ static

// Only assembly that the program can reach stops the build.
__attribute__((error("inline PTX cannot be emulated"))) void kg_inline_ptx();
#define KG_INLINE_PTX(...) kg_inline_ptx()

#include "kg_api.h"
#include "kg_atomics.h"
#include "kg_launch.h"
#include "kg_math.h"
#include "kg_threads.h"
#include "kg_vectors.h"
#include "kg_warp.h"
