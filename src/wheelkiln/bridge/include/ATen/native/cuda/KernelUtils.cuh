#pragma once
#include <wheelkiln/bridge/atomics.h>
