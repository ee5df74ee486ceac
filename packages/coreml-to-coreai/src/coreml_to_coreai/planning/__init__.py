"""What the asset will compute, still as MIL ops. Nothing here imports Core AI."""
