"""Raw files in, training batches out. Batch N is a pure function of the recipe, the data and N."""
