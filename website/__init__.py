"""What is behind `make site` and `make translations`. See docs/site.md."""
