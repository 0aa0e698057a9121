"""Users' arrays and arguments, checked."""
