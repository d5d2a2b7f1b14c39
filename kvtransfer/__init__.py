"""The channel that moves KV pages from a prefill pod to a decode pod. Internal."""
