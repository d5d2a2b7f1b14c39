"""Who holds which KV slots. Nothing here touches the keys and values themselves."""
