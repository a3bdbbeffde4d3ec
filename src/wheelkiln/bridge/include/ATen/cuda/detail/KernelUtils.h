#pragma once
#include <wheelkiln/bridge/kernel_utils.h>
