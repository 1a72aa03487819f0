"""Purging, erasing and adding up a whole work_dir."""
