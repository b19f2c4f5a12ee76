"""What the ranks are compared with: unsharded modules, and eager PyTorch."""
