"""Products over ragged groups of rows, whose bounds stay on the device."""
