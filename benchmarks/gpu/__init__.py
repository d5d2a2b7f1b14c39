"""`make gpu-check`: real model shapes with random weights, on one GPU and with no network."""
