#pragma once
#include <wheelkiln/bridge/tensor_info.h>
