// A vector that holds its first kInline items in itself, so that ordinary ranks need no allocation.
#pragma once

#include <cstddef>
#include <cstring>
#include <new>
#include <type_traits>

namespace tw::kernel {

template <typename T, size_t kInline>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T> && kInline > 0);

 public:
  SmallVector() {}  // not defaulted: `SmallVector{}` would then zero the inline items
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  ~SmallVector() { release(); }

  SmallVector& operator=(const SmallVector& other) {
    resize(other.size_);
    if (this != &other) copy_items(other);
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) take(other);
    return *this;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  const T* begin() const { return data_; }
  T* end() { return data_ + size_; }
  const T* end() const { return data_ + size_; }
  T& operator[](size_t index) { return data_[index]; }
  const T& operator[](size_t index) const { return data_[index]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }

  // By value, since growing would free an item of this vector that was passed by reference.
  void push_back(T item) {
    if (size_ == capacity_) grow(2 * capacity_);
    data_[size_++] = item;
  }
  void pop_back() { --size_; }
  void clear() { size_ = 0; }
  // Leaves new items unset.
  void resize(size_t size) {
    if (size > capacity_) grow(size > 2 * capacity_ ? size : 2 * capacity_);
    size_ = size;
  }

 private:
  bool on_heap() const { return capacity_ > kInline; }

  void release() {
    if (on_heap()) ::operator delete(data_);
  }

  void copy_items(const SmallVector& other) {
    for (size_t i = 0, size = size_; i < size; ++i) data_[i] = other.data_[i];
  }

  void take(SmallVector& other) {
    size_ = other.size_;
    if (other.on_heap()) {
      release();
      data_ = other.data_, capacity_ = other.capacity_;
      other.data_ = reinterpret_cast<T*>(other.inline_), other.capacity_ = kInline;
    } else {
      copy_items(other);
    }
    other.size_ = 0;
  }

  [[gnu::noinline]] void grow(size_t capacity) {
    if (capacity > size_t(-1) / 2 / sizeof(T)) throw std::bad_alloc();
    T* larger = static_cast<T*>(::operator new(capacity * sizeof(T)));
    std::memcpy(larger, data_, size_ * sizeof(T));
    release();
    data_ = larger, capacity_ = capacity;
  }

  T* data_ = reinterpret_cast<T*>(inline_);
  size_t size_ = 0, capacity_ = kInline;
  alignas(T) unsigned char inline_[kInline * sizeof(T)];
};

}  // namespace tw::kernel
