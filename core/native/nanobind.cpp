// nanobind's own runtime. setuptools takes no source from outside the project, so it is included.
#include <nb_combined.cpp>
