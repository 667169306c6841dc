"""Small helpers that know nothing of farms."""
