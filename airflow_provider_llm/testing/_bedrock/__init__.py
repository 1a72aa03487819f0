"""Stand-ins for Bedrock and S3."""
