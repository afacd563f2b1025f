"""What only the server runs: rounds, cohorts, aggregators and results. It touches no socket, file or clock."""
