"""Records, kernel arguments, scratch and results, declared once for the host and the templates."""
