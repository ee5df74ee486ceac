"""Files as bytes: contained names, bounded JSON, hashes and sizes."""
