// Host memory for tensors. Both functions need the GIL.
#pragma once

#include <cstddef>

namespace tw {

struct Block {
  void* start;  // null if there is no memory
  void (*release)(void* context);
  void* context;
};

Block allocate_block(size_t size, bool zeroed);
bool releases_block(void (*release)(void*));

}  // namespace tw
