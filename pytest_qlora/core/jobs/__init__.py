"""What a worker is asked to measure. A job holds everything that its evidence depends on."""
