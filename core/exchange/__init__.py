"""The protocols and Python values through which memory comes in and goes out."""
