"""The stages that write samples and activations to a store: planning on the driver, and the model worker."""
