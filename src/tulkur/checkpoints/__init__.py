"""The model directory, and importers for other toolkits' models."""
