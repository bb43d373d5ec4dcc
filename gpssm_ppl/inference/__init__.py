"""The backends, the record that they return, and the smoothers that they share."""
