"""`--quantize`: choose each layer's form so that the gates hold, and measure the file against its source."""
