// Prints what the machine can do on so many threads: bytes read from memory, and bfloat16 FLOP, each second.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#define KVRELAY_ISA native
#include "kernels/amx.h"
#include "kernels/vec.h"

using namespace kvrelay;
using namespace kvrelay::native;

// The best of several tries, because a neighbour can only slow one down.
template <class Work>
double best_rate(int num_threads, double amount_each, const Work& work) {
  double best = 0;
  for (int attempt = 0; attempt < 12; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> threads;
      for (int i = 0; i < num_threads; ++i) threads.emplace_back(work, i);
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::max(best, num_threads * amount_each / elapsed.count());
  }
  return best;
}

template <int Streams>
double read_rate(const char* memory, size_t bytes_each, int num_threads) {
  return best_rate(num_threads, bytes_each, [&](int thread) {
    Bits seen{};
    const char* own = memory + thread * bytes_each;
    for (size_t at = 0; at < bytes_each / Streams; at += 64) {
      for (int s = 0; s < Streams; ++s) {
        for (size_t i = 0; i < 64; i += sizeof(Bits))
          seen |= load<Bits>(own + s * (bytes_each / Streams) + at + i);
      }
    }
    asm volatile("" : : "m"(seen));
  });
}

// Without a bfloat16 instruction, a bfloat16 product costs at least a float32 one.
double flop_rate(int num_threads) {
  constexpr int kRounds = 20'000'000;
  return best_rate(num_threads, 2.0 * kRounds * kAccumulators * kLanes * kLineSteps<Operand<bf16>>, [](int) {
    volatile float unknown = 1e-3f;
    const Vec factor = splat(unknown);
    Vec sums[kAccumulators];
    for (Vec& sum : sums) sum = splat(unknown);
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 32
      for (Vec& sum : sums) {
#if defined(__AVX512BF16__)
        sum = _mm512_dpbf16_ps(sum, (__m512bh)factor, (__m512bh)factor);
#else
        sum = madd(factor, factor, sum);
#endif
      }
    }
    Vec total{};
#pragma GCC unroll 32
    for (const Vec& sum : sums) total += sum;
    unknown = total[0];
  });
}

// 0 without Intel's matrix unit.
double tile_flop_rate([[maybe_unused]] int num_threads) {
#if defined(__AMX_BF16__)
  constexpr int kRounds = 2'000'000, kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    return best_rate(num_threads, 2.0 * kRounds * 4 * tiles::kRows * kStrip * 32, [](int) {
      tiles::configure(tiles::kRows, 64);
      for (int round = 0; round < kRounds; ++round) {
        tiles::for_each<4>(
            []<int S>() { tiles::multiply_add<bf16, tiles::kSums + S, tiles::kInputs, tiles::kWeights>(); });
      }
    });
  }
#endif
  return 0;
}

int main(int, char** arguments) {
  const int num_threads = std::atoi(arguments[1]);
  constexpr size_t kBytesEach = 12345 * 64 * 8 * 81;  // half a GB, in parts that share no cache sets
  const size_t bytes = kBytesEach * num_threads;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, bytes, MADV_HUGEPAGE);
  const char* filled = static_cast<char*>(std::memset(memory, 1, bytes));
  const double read = std::max(
      {read_rate<1>(filled, kBytesEach, num_threads), read_rate<2>(filled, kBytesEach, num_threads),
       read_rate<4>(filled, kBytesEach, num_threads), read_rate<8>(filled, kBytesEach, num_threads)});
  std::printf("%g %g\n", read, std::max(flop_rate(num_threads), tile_flop_rate(num_threads)));
}
