// A recorded list of kernel calls, replayed without Python.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "isa.h"

namespace kvrelay {

// One instruction set's kernels and the threads that run them.
struct Runtime {
  Runtime(const std::string& isa, int num_threads, std::optional<CoreLedger> ledger)
      : kernels(kernel_set(isa)), pool(num_threads, ledger) {}

  const KernelSet& kernels;
  ThreadPool pool;
  std::mutex busy;  // held while `pool` is in use
};

// It holds addresses, not references: whoever records a program keeps its buffers alive.
class Program {
 public:
  Program(Runtime& runtime, int max_rows) : runtime_(runtime), max_rows_(max_rows) {}

  int max_rows() const { return max_rows_; }

  template <class Args>
  void add(Kernel<Args> KernelSet::* kernel, const Args& args) {
    calls_.push_back(
        [call = runtime_.kernels.*kernel, args](int rows, ThreadPool& pool) { call(args, rows, pool); });
  }

  void add(std::function<void(int rows)> call) {
    calls_.push_back([call](int rows, ThreadPool&) { call(rows); });
  }

  // Notes that the call just added writes to memory that outlasts the forward.
  void mark_store() { num_storing_ = calls_.size(); }

  // `stores_only` leaves out the calls after the last such one.
  void run(int rows, bool stores_only) {
    if (rows < 1 || rows > max_rows_)
      throw std::out_of_range("the program was not recorded for this many rows");
    std::lock_guard lock(runtime_.busy);
    for (size_t i = 0; i < (stores_only ? num_storing_ : calls_.size()); ++i) calls_[i](rows, runtime_.pool);
  }

 private:
  Runtime& runtime_;
  const int max_rows_;
  std::vector<std::function<void(int, ThreadPool&)>> calls_;
  size_t num_storing_ = 0;
};

}  // namespace kvrelay
