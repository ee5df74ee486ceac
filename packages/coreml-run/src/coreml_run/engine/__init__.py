"""Running a package's program, with PyTorch or Apple's runtime."""
