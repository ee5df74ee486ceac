"""The best palettes for a byte budget: sensitivities, widths, then rounding."""
