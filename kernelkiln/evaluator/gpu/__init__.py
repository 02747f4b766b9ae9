"""Access to the GPU from a worker: its memory, CUDA graphs, TF32 switches and peak rates."""
