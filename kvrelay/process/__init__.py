"""The life of each kind of process: a router, a pod, and a pod's other ranks."""
