"""What every stage shares: dtypes, scalar operations, integers, views and the UOp graph."""
