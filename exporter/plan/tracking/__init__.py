"""What incremental planning keeps from one plan to the next."""
