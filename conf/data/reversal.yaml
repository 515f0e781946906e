# Random words and their reversals, written to data/reversal.jsonl on first use.
name: reversal
