"""Each operator in plain torch: slow, readable, and exact to float64 when given float64."""
