"""Follows one row through the CPU reference a rule at a time, and shows what each did."""
