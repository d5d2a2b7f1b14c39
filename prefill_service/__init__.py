"""The prefill pod: computes prompts in chunks, and sends their pages to decode pods. Internal."""
