"""From a model's files, configuration or modules to what the layer takes."""
