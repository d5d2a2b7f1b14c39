// Compiled once per instruction set, with KVRELAY_ISA naming the namespace.
#include "kernels/kernel_set.h"

#include "kernels/attention.h"
#include "kernels/compressor.h"
#include "kernels/delta_rule.h"
#include "kernels/entries.h"
#include "kernels/experts.h"
#include "kernels/indexer.h"
#include "kernels/linear.h"
#include "kernels/pointwise.h"
#include "kernels/routing.h"
#include "kernels/rowwise.h"
#include "kernels/sampling.h"
#include "kernels/streams.h"
#include "kernels/window.h"

namespace kvrelay::KVRELAY_ISA {

extern const KernelSet kKernels;
const KernelSet kKernels = {embed,         linear,     route,          experts,      add_rms_norm,
                            pointwise,     rope_store, select_keys,    attention,    turn_heads,
                            store_entries, compress,   select_entries, read_streams, mix_streams,
                            conv,          delta_rule, dequantize,     sample,       score};

}  // namespace kvrelay::KVRELAY_ISA
