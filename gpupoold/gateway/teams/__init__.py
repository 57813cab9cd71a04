"""Teams' models, limits and fair shares. Start at `admission.py`."""
