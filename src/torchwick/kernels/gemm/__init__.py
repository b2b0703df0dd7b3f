"""Matrix products and convolutions: one plan, one driver, and a table of microkernels."""
