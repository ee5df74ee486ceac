"""What a checkpoint says: its family, its arithmetic and its tensors."""
