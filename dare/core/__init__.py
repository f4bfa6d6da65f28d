"""What every layer shares: checks, samples, keys, statuses and settings that scale with n."""
