"""Flags, old spellings, and one file a command."""
