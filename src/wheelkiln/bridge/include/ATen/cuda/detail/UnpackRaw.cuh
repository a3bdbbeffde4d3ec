#pragma once
#include <wheelkiln/bridge/generator.h>
