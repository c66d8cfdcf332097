// Touching fresh pages costs several times as much as copying into them. So large blocks ask for huge
// pages, and a few are kept after their release for the next tensor of about their size.
#include "tensor/blocks.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

#include <cstdint>
#include <cstdlib>
#include <new>

namespace tw {
namespace {

constexpr size_t kGrain = 64 << 10;
constexpr size_t kMaxKeptBytes = 128 << 20;
constexpr int kMaxKept = 8;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kLarge = SIZE_MAX;  // the sanitizer guards only what malloc gives
#else
constexpr size_t kLarge = 1 << 20;
#endif

struct Mapping {
  char* start;
  size_t size;
};

Mapping* kept[kMaxKept];  // the oldest first
int kept_count = 0;
size_t kept_bytes = 0;

Mapping* take(int index) {
  Mapping* mapping = kept[index];
  kept_bytes -= mapping->size;
  for (--kept_count; index < kept_count; ++index) kept[index] = kept[index + 1];
  return mapping;
}

#ifdef _WIN32
void unmap(Mapping* mapping) {
  VirtualFree(mapping->start, 0, MEM_RELEASE);
  delete mapping;
}

// Windows gives huge pages only to accounts that may lock memory.
Mapping* map(size_t size) {
  void* start = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  return start ? new Mapping{static_cast<char*>(start), size} : nullptr;
}
#else
void unmap(Mapping* mapping) {
  munmap(mapping->start, mapping->size);
  delete mapping;
}

Mapping* map(size_t size) {
  constexpr size_t kHugePage = 2 << 20;
  void* mapped = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* start = static_cast<char*>(mapped) + before;
  if (before) munmap(mapped, before);
  munmap(start + size, kHugePage - before);
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
  return new Mapping{start, size};
}
#endif

void release_large(void* context) {
  auto* mapping = static_cast<Mapping*>(context);
  if (mapping->size > kMaxKeptBytes) return unmap(mapping);
  while (kept_count == kMaxKept || kept_bytes + mapping->size > kMaxKeptBytes) unmap(take(0));
  kept[kept_count++] = mapping;
  kept_bytes += mapping->size;
}

void release_small(void* context) { std::free(context); }

}  // namespace

Block allocate_block(size_t size, bool zeroed) {
  if (size < kLarge) {
    void* start = zeroed ? std::calloc(size, 1) : std::malloc(size);
    return {start, release_small, start};
  }
  size = (size + kGrain - 1) / kGrain * kGrain;
  Mapping* mapping = nullptr;
  for (int i = kept_count; !zeroed && !mapping && i-- > 0;)
    if (kept[i]->size >= size && kept[i]->size <= size + size / 4) mapping = take(i);
  if (!mapping) mapping = map(size);
  if (!mapping) {
    while (kept_count) unmap(take(0));
    mapping = map(size);
  }
  return {mapping ? mapping->start : nullptr, release_large, mapping};
}

bool releases_block(void (*release)(void*)) { return release == release_small || release == release_large; }

}  // namespace tw
