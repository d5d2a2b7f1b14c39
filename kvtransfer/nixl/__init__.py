"""--transfer nixl: frames say where pages lie, and NIXL moves them from pool to pool.

The decode pod reads them where the network can do that by itself: RDMA, NVLink and shared memory. A write
there could come at any time from a pod that was frozen, with no way to stop it. Over TCP the prefill pod
writes them, and closing the socket stops that. UCX can only emulate a read there, which is not safe.
"""
