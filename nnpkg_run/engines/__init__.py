"""Adapters that give each inference runtime (an "engine") the interface in `base.py`."""
