"""Packages of GPU kernels, written with the ops of torch (docs/compatibility.md)."""
