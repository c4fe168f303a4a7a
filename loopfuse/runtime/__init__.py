"""Building, caching, loading and launching what the compiler prints."""
