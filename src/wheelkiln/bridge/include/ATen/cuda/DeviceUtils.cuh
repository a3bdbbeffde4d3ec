#pragma once
#include <wheelkiln/bridge/warps.h>
