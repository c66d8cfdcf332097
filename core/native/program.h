// A planned copy between two layouts, which can be run on any memory that is laid out so.
#pragma once

#include "kernel/plan.h"
#include "view.h"

namespace tw {

class Program {
 public:
  // `nests` carry values and `blanks` write zero bytes. Both are checked against the layouts.
  Program(const Layout& source, const Layout& destination, const std::vector<kernel::Nest>& nests,
          const std::vector<kernel::Nest>& blanks, const std::vector<kernel::Affine>& affines);
  Program(const Program&) = delete;

  // Whether the two are on the host, and span the bytes and hold the elements that were planned for.
  bool fits(const View& source, const View& destination) const;
  // The two fit, and share no element.
  void run(const View& source, const View& destination) const;

 private:
  Layout source_, destination_;
  std::vector<std::vector<uint8_t>> tables_;  // what the affines point at
  kernel::Pipeline converting_, blanking_;
  std::vector<kernel::Plan> plans_, blanks_;
};

void bind_program(nb::module_& module);

}  // namespace tw
