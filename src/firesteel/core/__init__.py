"""What every stage shares. It imports no stage."""
