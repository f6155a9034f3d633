"""What `jit`, `grad` and `vmap` share in order to run a function once and keep its graph."""
