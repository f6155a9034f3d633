"""What lies behind a tensor: its storage, writes as states, and their evaluation."""
