"""--transfer nixl: frames say where pages lie, and NIXL moves them from pool to pool.

The decode pod reads them where the network can do that by itself: RDMA, CUDA IPC and shared memory. A write
there could come at any time from a pod that was frozen, with no way to stop it. So writes take no path but
TCP, where closing the socket stops them. They are needed because UCX's emulated read over TCP is not safe.
"""
