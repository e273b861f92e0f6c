"""The baselines for dsc. Each module is a program that needs PyTorch and Triton, and prints lines of JSON."""
