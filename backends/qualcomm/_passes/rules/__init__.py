"""Every rewrite. A rule's folder is its kind, and phases.py has their order."""
