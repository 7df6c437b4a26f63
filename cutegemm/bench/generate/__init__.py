"""`cutegemm bench generate`: a whole language model through transformers' `generate`."""
