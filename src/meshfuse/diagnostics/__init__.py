"""Looking into the backend: `explain`, `compare`, and the report with its picture."""
