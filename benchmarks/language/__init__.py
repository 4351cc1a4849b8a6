"""Language models: their agreement with other runtimes, their perplexity and their speed."""
