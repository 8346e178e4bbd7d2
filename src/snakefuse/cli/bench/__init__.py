"""The headline benchmark: its workloads, the timing method, and the table and chart."""
