"""Files -> documents -> token cache. No torch."""
