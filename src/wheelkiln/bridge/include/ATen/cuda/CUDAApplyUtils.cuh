#pragma once
#include <wheelkiln/bridge/atomics.h>
#include <wheelkiln/bridge/cuda.h>
#include <wheelkiln/bridge/tensor_info.h>
