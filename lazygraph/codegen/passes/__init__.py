"""What is decided about a tile program before any code is emitted. `lower` gives the order."""
