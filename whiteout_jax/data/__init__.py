"""Tables, preprocessing, folds, data sets and stored arrays."""
