"""The recipe for our build of Kompute: a CMake project, our own C++, and the edits that call it."""
