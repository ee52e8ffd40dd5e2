"""Files and stored descriptions: atomic writes, versions, and what may be built."""
