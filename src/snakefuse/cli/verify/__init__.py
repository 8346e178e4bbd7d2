"""What `snakefuse verify` checks: `operators`, and a whole `codec`. `trial` has what they share."""
