"""The channel that moves regions of the cache from a prefill pod to a decode pod. Internal."""
