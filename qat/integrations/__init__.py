"""The Object Detection API, DeepLab, and running their TF1-era scripts."""
