"""The back end for NVIDIA GPUs: Triton kernels, and torch for dense products.

Triton decides as it is first imported whether kernels compile or run in its interpreter (TRITON_INTERPRET).
"""
