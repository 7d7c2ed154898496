"""Tables in CSV, JSON, JSON Lines and Parquet, and choosing their columns."""
