"""Renders the templates as CUDA and as GLSL.

`python -m gpusample.codegen` rewrites shaders/ from them, and the stub of the parameters' fields. That needs
glslangValidator. Sampling reads only what this wrote.
"""
