// Memory maps that unmap themselves: zeroed buffers, and read-only files.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>

namespace kvrelay {

struct Unmap {
  size_t bytes;
  void operator()(void* data) const { munmap(data, bytes); }
};

template <class T>
using Mapped = std::unique_ptr<T[], Unmap>;

// Costs no memory until it is touched.
template <class T>
Mapped<T> lazy_zeros(size_t count) {
  const size_t bytes = std::max<size_t>(count, 1) * sizeof(T);
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<T*>(data), Unmap{bytes}};
}

// For a buffer that is used at random, where each first touch would be a page fault in the middle of a
// request.
template <class T>
Mapped<T> resident_zeros(size_t count) {
  Mapped<T> zeros = lazy_zeros<T>(count);
  madvise(zeros.get(), count * sizeof(T), MADV_HUGEPAGE);
  std::fill_n(zeros.get(), count, T{});
  return zeros;
}

// Zeros that another process can map too, by the descriptor.
class SharedZeros {
 public:
  explicit SharedZeros(size_t bytes) : descriptor_(memfd_create("kvrelay", MFD_CLOEXEC)), size_(bytes) {
    if (descriptor_ >= 0 && ftruncate(descriptor_, bytes) == 0) {
      data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    }
    if (data_ == MAP_FAILED) {
      close(descriptor_);
      throw std::bad_alloc();
    }
  }
  SharedZeros(const SharedZeros&) = delete;
  ~SharedZeros() {
    munmap(data_, size_);
    close(descriptor_);
  }

  int descriptor() const { return descriptor_; }
  std::span<std::byte> bytes() const { return {static_cast<std::byte*>(data_), size_}; }

 private:
  const int descriptor_;
  const size_t size_;
  void* data_ = MAP_FAILED;
};

inline const size_t kPageBytes = sysconf(_SC_PAGESIZE);

// A file that is read a few bytes at a time, at random.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    struct stat status;
    if (descriptor_ >= 0 && fstat(descriptor_, &status) == 0) size_ = status.st_size;
    if (size_ > 0) data_ = {map(nullptr), Unmap{size_}};
    if (!data_) {
      const std::string reason =
          descriptor_ >= 0 && size_ == 0 ? "it is empty" : std::generic_category().message(errno);
      if (descriptor_ >= 0) close(descriptor_);
      throw std::invalid_argument("cannot map " + path + ": " + reason);
    }
    can_populate_ = populate(0, 1);
  }
  MappedFile(const MappedFile&) = delete;
  ~MappedFile() { close(descriptor_); }

  size_t size() const { return size_; }

  // Returns at once. It doesn't ask mincore() first, which calls every page of someone else's file resident.
  void start_reading(size_t offset, size_t bytes) const {
    posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_WILLNEED);
  }

  // Null if the disk fails or the file has shrunk, where a plain read would kill the process with SIGBUS.
  const std::byte* read(size_t offset, size_t bytes) {
    touched_ = true;
    if (lseek(descriptor_, 0, SEEK_END) < off_t(offset + bytes))
      return nullptr;  // its last page would read as zeros
    if (can_populate_ && !populate(offset, bytes)) return nullptr;
    return data_.get() + offset;
  }

  // Takes what was read out of this process's resident memory and page tables. The page cache keeps it.
  void forget() {
    if (touched_) map(data_.get());
    touched_ = false;
  }

 private:
  std::byte* map(void* at) const {
    void* data = mmap(at, size_, PROT_READ, MAP_SHARED | (at ? MAP_FIXED : 0), descriptor_, 0);
    if (data == MAP_FAILED) return nullptr;
    madvise(data, size_, MADV_RANDOM);
    return static_cast<std::byte*>(data);
  }

  bool populate(size_t offset, size_t bytes) const {
    constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, since Linux 5.14; older headers lack the name
    const size_t start = offset / kPageBytes * kPageBytes;
    return madvise(data_.get() + start, offset + bytes - start, kPopulateRead) == 0;
  }

  const int descriptor_;
  size_t size_ = 0;
  Mapped<std::byte> data_;
  bool can_populate_ = false, touched_ = false;
};

}  // namespace kvrelay
