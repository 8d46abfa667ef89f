"""Two products back to back, with the intermediate kept on the chip."""
