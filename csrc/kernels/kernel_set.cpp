// Compiled once per instruction set, with KVRELAY_ISA naming the namespace.
#include "kernels/kernel_set.h"

#include "kernels/attention.h"
#include "kernels/linear.h"
#include "kernels/rowwise.h"
#include "kernels/sampling.h"

namespace kvrelay::KVRELAY_ISA {

extern const KernelSet kKernels;
const KernelSet kKernels = {embed, linear, add_rms_norm, rope_store, attention, sample, score};

}  // namespace kvrelay::KVRELAY_ISA
