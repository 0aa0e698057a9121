"""The runtime on Kompute, and the recipe for our build: a CMake project, our own C++, and the edits."""
