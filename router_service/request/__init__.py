"""One request, from its admission to its last token, across any failover."""
