"""Graph in, Plan out; then the Plan lowered onto the quantized ops, in place."""
