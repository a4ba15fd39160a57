"""Storage backends: a local directory or an S3 bucket."""
