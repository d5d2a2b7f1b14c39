"""--transfer nixl: frames say where pages lie, and the decode pod's ranks read them, from pool to pool."""
