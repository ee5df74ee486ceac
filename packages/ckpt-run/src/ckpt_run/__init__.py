"""Run a Hugging Face checkpoint a block at a time, and measure it against another."""
