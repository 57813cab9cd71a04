"""Public traces of GPU jobs, replayed with and without lending."""
