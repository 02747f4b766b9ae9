"""Gives workers access to the GPU: its memory, the shared buffer, CUDA graphs, TF32 switches and peak rates."""
