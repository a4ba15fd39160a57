"""The analyses that run on a store's datasets, with their registry and runner."""
