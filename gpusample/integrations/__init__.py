"""gpusample inside other libraries, one module each. Importing a module imports its library."""
