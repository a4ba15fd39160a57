"""Sections, tables and charts, and their terminal and HTML renderers. Nothing here imports an analysis."""
