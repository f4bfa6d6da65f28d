"""Plans the fits, runs them and stores them."""
