"""Files as bytes: contained names, bounded JSON, hashes, sizes and safe renames."""
