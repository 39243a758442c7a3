"""The two-stage EPDMS of NAVSIM v2: reactive traffic, and synthetic scenes that follow each original one."""
