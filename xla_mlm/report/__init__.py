"""The report of a run and the card of its model, from run.json and metrics.jsonl alone. No torch."""
