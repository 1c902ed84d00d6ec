"""Models that are fitted without a `Trainer`. Each owns its buffers, `fit` and `forward`."""
