"""What a package's graph alone decides."""
