"""How far a candidate is from a checkpoint. PyTorch is imported only to run one."""
