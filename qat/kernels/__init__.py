"""The quantized ops, in stock TensorFlow (`portable`) and in C++ for the CPU (`native`)."""
