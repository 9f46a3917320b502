"""Any operator, from its TE definition."""
