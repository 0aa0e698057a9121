"""What a user of an engine waits for. Each module is a program that prints a table."""
