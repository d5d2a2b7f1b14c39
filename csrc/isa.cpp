#include "isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <stdexcept>
#include <utility>

namespace kvrelay {

namespace portable {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace avx2_vnni {
extern const KernelSet kKernels;
}
namespace avx512_vnni {
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels;
}
namespace avx512_bf16 {
extern const KernelSet kKernels;
}
namespace amx {
extern const KernelSet kKernels;
}

namespace {

#if defined(__x86_64__)
// For bfloat16 and for int8. Linux lets a process use the tile registers only once it has asked.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned edx = 0, other;
  return __get_cpuid_count(7, 0, &other, &other, &other, &edx) && edx & 1 << 22 && edx & 1 << 25 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<std::pair<std::string, const KernelSet*>> runnable_sets() {
  std::vector<std::pair<std::string, const KernelSet*>> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16")) {
        if (may_use_amx()) sets.emplace_back("amx", &amx::kKernels);
        sets.emplace_back("avx512_bf16", &avx512_bf16::kKernels);
      }
      sets.emplace_back("avx512_vnni", &avx512_vnni::kKernels);
    }
    sets.emplace_back("avx512", &avx512::kKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    unsigned eax = 0, other;  // many compilers have no name for AVX-VNNI
    if (__get_cpuid_count(7, 1, &eax, &other, &other, &other) && eax & 1 << 4)
      sets.emplace_back("avx2_vnni", &avx2_vnni::kKernels);
    sets.emplace_back("avx2", &avx2::kKernels);
  }
#endif
  sets.emplace_back("portable", &portable::kKernels);
  return sets;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const auto& [name, set] : runnable_sets()) names.push_back(name);
  return names;
}

const KernelSet& kernel_set(const std::string& isa) {
  for (const auto& [name, set] : runnable_sets()) {
    if (name == isa) return *set;
  }
  throw std::invalid_argument("this CPU can't run the instruction set '" + isa + "'");
}

}  // namespace kvrelay
