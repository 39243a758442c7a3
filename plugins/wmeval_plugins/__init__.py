"""The built-in datasets, tasks, metrics and recipes, one subpackage for each family."""
