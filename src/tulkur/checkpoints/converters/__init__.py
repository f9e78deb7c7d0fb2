"""Importers and exporters for the checkpoint formats of other toolkits."""
