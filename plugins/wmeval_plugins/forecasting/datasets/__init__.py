"""The datasets of dense forecasting, in their official layouts."""
