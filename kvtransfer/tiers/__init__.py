"""Cache tiers: prefixes in host memory, on disk and on other pods. They move blocks, and know no model."""
