"""The decoder as an ML Program: its interface, weight formats and plan."""
