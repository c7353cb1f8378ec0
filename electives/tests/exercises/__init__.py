"""One file for each exercise, which checks every sentence of its specification."""
