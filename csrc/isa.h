// Finds the kernel sets that this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernel_set.h"

namespace kvrelay {

// Fastest first.
std::vector<std::string> supported_isas();

// Throws std::invalid_argument unless `isa` is one of supported_isas().
const KernelSet& kernel_set(const std::string& isa);

}  // namespace kvrelay
